// The two operators that mix tokens, and so use memory that the host keeps between steps.
#include "core/attention.h"
#include "core/delta_net.h"
#include "ort/reading.h"

namespace qwen {
namespace {

using ort::kFloat, ort::kInt32, ort::kUint8;

AttentionSpec AttentionOf(const Node& node, Element cache_type) {
  return {.heads = node.Integer("heads"),
          .kv_heads = node.Integer("kv_heads"),
          .head_dim = node.Integer("head_dim"),
          .layer = node.Integer("layer"),
          .layers = node.Integer("layers"),
          .gated = node.Integer("gated") != 0,
          .window = node.Integer("window"),
          .q_norm = node.Integer("q_norm"),
          .k_norm = node.Integer("k_norm"),
          .epsilon = node.Real("epsilon"),
          .frequencies = node.Reals("frequencies"),
          .element = cache_type};
}

DeltaNetSpec DeltaNetOf(const Node& node) {
  return {.key_heads = node.Integer("key_heads"),
          .value_heads = node.Integer("value_heads"),
          .key_dim = node.Integer("key_dim"),
          .value_dim = node.Integer("value_dim"),
          .kernel = node.Integer("kernel"),
          .layer = node.Integer("layer"),
          .layers = node.Integer("layers"),
          .conv = node.Integer("conv"),
          .decay_rate = node.Integer("decay_rate"),
          .step_bias = node.Integer("step_bias"),
          .gain = node.Integer("gain"),
          .epsilon = node.Real("epsilon")};
}

class PagedAttention : public Operator {
 public:
  explicit PagedAttention(const Node& node) : Operator(node), attention_(AttentionOf(node, settings().cache_type)) {}

 private:
  enum Inputs { kQkv = 1, kCos, kSin, kSpans, kPageTable, kCache };

  void Load(const Call& call) override { attention_.Load(Weights(call)); }

  void Compute(const Call& call) const override {
    const AttentionSpec& spec = attention_.spec();
    const Spans spans = SpansOf(call, kSpans);
    const auto rows = [&](size_t input, Index width) { return RowsOf(call, input, width, spans.tokens()).data; };
    const auto table = call.Input<const int32_t>(kPageTable);
    const auto pool = call.Input<uint8_t>(kCache);
    const AttentionInputs inputs{.qkv = rows(kQkv, spec.input_width()),
                                 .cos = rows(kCos, spec.pairs()),
                                 .sin = rows(kSin, spec.pairs()),
                                 .spans = spans,
                                 .page_table = table.data,
                                 .page_table_size = table.rows * table.columns,
                                 .pool = pool.data,
                                 .pages = pool.rows,
                                 .page_bytes = pool.columns};
    attention_.Run(call.machine(), inputs, call.Output(0, spans.tokens(), spec.output_width()));
  }

  Attention attention_;
};

class Recurrence : public Operator {
 public:
  explicit Recurrence(const Node& node) : Operator(node), net_(DeltaNetOf(node)) {}

 private:
  enum Inputs { kMixed = 1, kSpans, kStateTable, kStates };

  void Load(const Call& call) override { net_.Load(Weights(call)); }

  void Compute(const Call& call) const override {
    const Spans spans = SpansOf(call, kSpans);
    const auto table = call.Input<const int32_t>(kStateTable);
    Require(table.columns == 2 && table.rows == spans.size(),
            "each of {} spans needs two states, and the state table is {} x {}", spans.size(), table.rows,
            table.columns);
    const auto pool = call.Input<float>(kStates);
    const float* mixed = RowsOf(call, kMixed, net_.spec().input_width(), spans.tokens()).data;
    const DeltaNetInputs inputs{.mixed = mixed,
                                .spans = spans,
                                .state_table = table.data,
                                .pool = pool.data,
                                .states = pool.rows,
                                .state_floats = pool.columns};
    net_.Run(call.machine(), inputs, call.Output(0, spans.tokens(), net_.spec().values()));
  }

  DeltaNet net_;
};

}  // namespace

Signature PagedAttentionSignature() {
  return {.name = "PagedAttention",
          .inputs = {kUint8, kFloat, kFloat, kFloat, kInt32, kInt32, kUint8},
          .outputs = {kFloat},
          .required_inputs = 7,
          .make = Make<PagedAttention>};
}

Signature DeltaNetSignature() {
  return {.name = "DeltaNet",
          .inputs = {kUint8, kFloat, kInt32, kInt32, kFloat},
          .outputs = {kFloat},
          .required_inputs = 5,
          .make = Make<Recurrence>};
}

}  // namespace qwen
