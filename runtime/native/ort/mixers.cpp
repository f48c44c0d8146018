// The two operators that mix tokens, and so use memory that the host keeps between steps.
#include "core/attention.h"
#include "core/delta_net.h"
#include "ort/reading.h"

namespace qwen {
namespace {

using ort::kFloat, ort::kInt32, ort::kUint8;

class PagedAttention : public Operator {
 public:
  explicit PagedAttention(const Node& node)
      : Operator(node),
        attention_({node.Integer("heads"), node.Integer("kv_heads"), node.Integer("head_dim"), node.Integer("layer"),
                    node.Integer("layers"), node.Integer("gated") != 0, node.Integer("window"), node.Integer("q_norm"),
                    node.Integer("k_norm"), node.Real("epsilon"), node.Reals("frequencies"), settings().cache_type}) {}

 private:
  enum Inputs { kQkv = 1, kCos, kSin, kSpans, kPageTable, kCache };

  void Load(const Call& call) override { attention_.Load(Weights(call)); }

  void Compute(const Call& call) const override {
    const AttentionSpec& spec = attention_.spec();
    const Spans spans = SpansOf(call, kSpans);
    const auto rows = [&](size_t input, Index width) { return RowsOf(call, input, width, spans.tokens()).data; };
    const auto table = call.Input<const int32_t>(kPageTable);
    const auto pool = call.Input<uint8_t>(kCache);
    const AttentionInputs inputs{rows(kQkv, spec.input_width()),
                                 rows(kCos, spec.pairs()),
                                 rows(kSin, spec.pairs()),
                                 spans,
                                 table.data,
                                 table.rows * table.columns,
                                 pool.data,
                                 pool.rows,
                                 pool.columns};
    attention_.Run(call.machine(), inputs, call.Output(0, spans.tokens(), spec.output_width()));
  }

  Attention attention_;
};

class Recurrence : public Operator {
 public:
  explicit Recurrence(const Node& node)
      : Operator(node),
        net_({node.Integer("key_heads"), node.Integer("value_heads"), node.Integer("key_dim"),
              node.Integer("value_dim"), node.Integer("kernel"), node.Integer("layer"), node.Integer("layers"),
              node.Integer("conv"), node.Integer("decay_rate"), node.Integer("step_bias"), node.Integer("gain"),
              node.Real("epsilon")}) {}

 private:
  enum Inputs { kMixed = 1, kSpans, kStateTable, kStates };

  void Load(const Call& call) override { net_.Load(Weights(call)); }

  void Compute(const Call& call) const override {
    const Spans spans = SpansOf(call, kSpans);
    const auto table = call.Input<const int32_t>(kStateTable);
    Require(table.columns == 2 && table.rows == spans.end() - spans.begin(), "each span needs two states");
    const auto pool = call.Input<float>(kStates);
    const float* mixed = RowsOf(call, kMixed, net_.spec().input_width(), spans.tokens()).data;
    net_.Run(call.machine(), {mixed, spans, table.data, pool.data, pool.rows, pool.columns},
             call.Output(0, spans.tokens(), net_.spec().values()));
  }

  DeltaNet net_;
};

}  // namespace

Signature PagedAttentionSignature() {
  return {
      "PagedAttention", {kUint8, kFloat, kFloat, kFloat, kInt32, kInt32, kUint8}, {kFloat}, 7, Make<PagedAttention>};
}

Signature DeltaNetSignature() {
  return {"DeltaNet", {kUint8, kFloat, kInt32, kInt32, kFloat}, {kFloat}, 5, Make<Recurrence>};
}

}  // namespace qwen
