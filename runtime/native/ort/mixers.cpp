// The operators that mix tokens. A decoder's two use memory that the host keeps between steps.
#include <numeric>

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

// A vision tower's, among all of one image's patches. Its keys and values last only for the call.
class UnmaskedAttention : public Operator {
 public:
  explicit UnmaskedAttention(const Node& node)
      : Operator(node),
        heads_(node.Integer("heads")),
        is_exact_(settings().terms > 1 || node.Integer("exact", 0) != 0) {}

 private:
  enum Inputs { kQkv = 1, kCos, kSin };

  void Compute(const Call& call) const override {
    const auto qkv = call.Input<const float>(kQkv);
    Require(IsDimension(qkv.rows) && IsDimension(heads_) && qkv.columns % (3 * heads_) == 0,
            "{} x {} is not Q, K and V of {} heads", qkv.rows, qkv.columns, heads_);
    const Index size = qkv.columns / (3 * heads_), pages = DivideUp(qkv.rows, kPageTokens);
    const Element element = is_exact_ ? Element::kFloat : Element::kHalf;
    Attention attention({.heads = heads_,
                         .kv_heads = heads_,
                         .head_dim = size,
                         .layer = 0,
                         .layers = 1,
                         .gated = false,
                         .window = 0,
                         .q_norm = kAbsent,
                         .k_norm = kAbsent,
                         .epsilon = 0,
                         .frequencies = std::vector<float>(size / 2),  // only an int8 cache needs their values
                         .element = element,
                         .unmasked = qkv.rows});
    attention.Load(Weights(call));
    const Index page_bytes = heads_ * Tile::Bytes(size, element);
    const Buffer pool(pages * page_bytes);
    std::vector<int32_t> table(pages);
    std::iota(table.begin(), table.end(), 0);
    const Span span{.start = 0, .count = static_cast<int32_t>(qkv.rows), .rows = 0, .first_page = 0};
    const AttentionInputs inputs{.qkv = qkv.data,
                                 .cos = RowsOf(call, kCos, size / 2, qkv.rows).data,
                                 .sin = RowsOf(call, kSin, size / 2, qkv.rows).data,
                                 .spans = {&span, 1},
                                 .page_table = table.data(),
                                 .page_table_size = pages,
                                 .pool = pool.data(),
                                 .pages = pages,
                                 .page_bytes = page_bytes};
    attention.Run(call.machine(), inputs, call.Output(0, qkv.rows, heads_ * size));
  }

  Index heads_;
  bool is_exact_;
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

Signature UnmaskedAttentionSignature() {
  return {.name = "UnmaskedAttention",
          .inputs = {kUint8, kFloat, kFloat, kFloat},
          .outputs = {kFloat},
          .required_inputs = 4,
          .make = Make<UnmaskedAttention>};
}

Signature DeltaNetSignature() {
  return {.name = "DeltaNet",
          .inputs = {kUint8, kFloat, kInt32, kInt32, kFloat},
          .outputs = {kFloat},
          .required_inputs = 5,
          .make = Make<Recurrence>};
}

}  // namespace qwen
