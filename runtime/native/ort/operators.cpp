// Each operator's attributes and tensors, checked and handed to core/. docs/reference/file.md lists them.
#include "ort/operators.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <optional>

#include "core/experts.h"
#include "core/head.h"
#include "core/norm.h"
#include "core/packed_matrix.h"
#include "core/quantized_panels.h"
#include "ort/adapted.h"
#include "ort/reading.h"

namespace qwen {
namespace {

// Inputs 1 and 2 are the residual and any update. Output 1 is their sum.
Stream StreamOf(const Call& call, const Tensor<const float>& residual) {
  const float* update = call.Has(2) ? RowsOf(call, 2, residual.columns, residual.rows).data : nullptr;
  return {residual.data, update, call.Output(1, residual.rows, residual.columns)};
}

PackedMatrix::RowSource PlainRows(const Tensor<const float>& x) {
  return [&x](Index row, float* /*scratch*/) { return x.data + row * x.columns; };
}

class Embed : public Operator {
 public:
  explicit Embed(const Node& node) : Operator(node), spec_(MatrixOf(node)) {}

 private:
  void Compute(const Call& call) const override {
    const auto ids = call.Input<const int64_t>(1);
    Require(ids.columns == 1 && ids.rows <= kLargestDimension, "the ids must be a vector, not {} x {}", ids.rows,
            ids.columns);
    const Index width = std::visit([](const auto& spec) { return spec.columns; }, spec_);
    float* out = call.Output(0, ids.rows, width);
    if (const auto* spec = std::get_if<MatrixSpec>(&spec_)) {
      const StoredMatrix table(*spec, Weights(call));
      return call.machine().ForEachRow(ids.rows, [&](Index row) { table.ReadRow(ids.data[row], out + row * width); });
    }
    // The system maps far more than a row at a time, so a few prompts would bring in the whole of a float table.
    constexpr Index kRowsPerRelease = 16;
    const StoredFloats table(std::get<FloatSpec>(spec_), Weights(call));
    for (Index row = 0; row < ids.rows; ++row) {
      table.ReadRow(ids.data[row], out + row * width);
      if (++rows_read_ % kRowsPerRelease == 0) table.Release();
    }
  }

  AnySpec spec_;
  mutable std::atomic<Index> rows_read_{0};
};

class Rope : public Operator {
 public:
  explicit Rope(const Node& node)
      : Operator(node),
        frequencies_(node.Reals("frequencies")),
        amplitude_(node.Real("amplitude")),
        row_pairs_(node.Integer("row_pairs", 0)),
        column_pairs_(node.Integer("column_pairs", 0)) {}

 private:
  void Compute(const Call& call) const override {
    const Spans spans = SpansOf(call, 1);
    const auto pairs = static_cast<Index>(frequencies_.size());
    float *cos = call.Output(0, spans.tokens(), pairs), *sin = call.Output(1, spans.tokens(), pairs);
    std::vector<float> positions;
    for (const Span& span : spans) {
      for (Index position = span.start; position < span.end(); ++position)
        positions.push_back(static_cast<float>(position));
    }
    static constexpr int64_t kText[kAxes] = {};
    const auto offsets = call.Has(2) ? call.Input<const int64_t>(2) : Tensor<const int64_t>{kText, 1, kAxes};
    Require(offsets.columns == kAxes && (offsets.rows == 1 || offsets.rows == spans.tokens()),
            "the position offsets must be 1 x 3 or {} x 3, not {} x {}", spans.tokens(), offsets.rows, offsets.columns);
    call.machine().ForEachRow(spans.tokens(), [&](Index token) {
      const int64_t* own = offsets.data + token % offsets.rows * kAxes;
      for (Index pair = 0; pair < pairs; ++pair) {
        const float angle = (positions[token] + static_cast<float>(own[AxisOf(pair)])) * frequencies_[pair];
        cos[token * pairs + pair] = std::cos(angle) * amplitude_;
        sin[token * pairs + pair] = std::sin(angle) * amplitude_;
      }
    });
  }

  // The pairs take time, row and column in turns, until the last two have had their shares.
  [[nodiscard]] Index AxisOf(Index pair) const {
    const Index axis = pair % kAxes;
    return pair / kAxes < (axis == 1 ? row_pairs_ : column_pairs_) ? axis : 0;
  }

  static constexpr Index kAxes = 3;
  std::vector<float> frequencies_;
  float amplitude_;
  Index row_pairs_, column_pairs_;
};

// An image's rows take the place of its pads' embeddings. Their later levels are added to the stream.
class PutRows : public Operator {
 public:
  explicit PutRows(const Node& node) : Operator(node), level_(node.Integer("level")) {}

 private:
  void Compute(const Call& call) const override {
    const auto x = call.Input<const float>(1), rows = call.Input<const float>(2);
    const auto places = call.Input<const int64_t>(3);
    Require(x.columns > 0 && level_ >= 0 && level_ < rows.columns / x.columns,
            "image rows of {} have no level {} of {} columns", rows.columns, level_, x.columns);
    Require(places.rows * places.columns == rows.rows, "{} image rows need as many places, not {}", rows.rows,
            places.rows * places.columns);
    float* out = call.Output(0, x.rows, x.columns);
    std::copy_n(x.data, x.rows * x.columns, out);
    for (Index row = 0; row < rows.rows; ++row) {
      const Index place = places.data[row];
      Require(place >= 0 && place < x.rows, "an image's place {} is outside the {} tokens", place, x.rows);
      const float* given = rows.data + row * rows.columns + level_ * x.columns;
      float* own = out + place * x.columns;
      for (Index i = 0; i < x.columns; ++i) own[i] = level_ == 0 ? given[i] : own[i] + given[i];
    }
  }

  Index level_;
};

class KeepLast : public Operator {
 public:
  using Operator::Operator;

 private:
  void Compute(const Call& call) const override {
    const auto x = call.Input<const float>(1);
    const Spans spans = SpansOf(call, 2);
    Require(x.rows == spans.tokens(), "the spans' {} tokens do not add up to the {} given", spans.tokens(), x.rows);
    float* out = call.Output(0, spans.rows(), x.columns);
    const float* end = x.data;
    for (const Span& span : spans) {
      end += span.count * x.columns;
      out = std::copy(end - span.rows * x.columns, end, out);
    }
  }
};

class AddNorm : public Operator {
 public:
  explicit AddNorm(const Node& node)
      : Operator(node), width_(node.Integer("columns")), gain_(node.Integer("gain")), norm_{{}, node.Real("epsilon")} {
    Require(IsDimension(width_) && width_ % kWidestLanes == 0 && gain_ >= 0,
            "a norm needs a gain and a multiple of 16 columns, not the offset {} and {}", gain_, width_);
  }

 private:
  void Load(const Call& call) override { norm_.gains = Weights(call).Floats(gain_, width_); }

  void Compute(const Call& call) const override {
    const auto x = RowsOf(call, 1, width_);
    const Stream stream = StreamOf(call, x);
    float* out = call.Output(0, x.rows, width_);
    const Machine& machine = call.machine();
    machine.ForEachRow(x.rows, [&](Index row) { stream.AddAndNorm(machine.kernels, norm_, row, out + row * width_); });
  }

  Index width_, gain_;
  Norm norm_;
};

class Product : public Operator {
 public:
  explicit Product(const Node& node)
      : Operator(node), matrix_(node, MatrixOf(node), Gating::kNone), bias_(node.Integer("bias")) {}

 private:
  void Load(const Call& call) override { matrix_.Pack(call.machine(), Weights(call), bias_); }

  void Compute(const Call& call) const override {
    const auto x = RowsOf(call, 1, matrix_.inputs());
    matrix_.Apply(call, PlainRows(x), x.rows, settings().terms);
  }

  AdaptedMatrix matrix_;
  Index bias_;
};

class NormedProduct : public Operator {
 public:
  explicit NormedProduct(const Node& node)
      : Operator(node),
        matrix_(node, MatrixOf(node), node.Integer("gated") != 0 ? Gating::kHalves : Gating::kNone),
        bias_(node.Integer("bias")),
        gain_(node.Integer("gain")),
        norm_{{}, node.Real("epsilon")} {
    Require(gain_ >= 0, "a norm needs a gain, not the offset {}", gain_);
  }

 private:
  void Load(const Call& call) override {
    norm_.gains = Weights(call).Floats(gain_, matrix_.inputs());
    matrix_.Pack(call.machine(), Weights(call), bias_);
  }

  void Compute(const Call& call) const override {
    const auto x = RowsOf(call, 1, matrix_.inputs());
    const Stream stream = StreamOf(call, x);
    const auto normed = [this, &stream](Index row, float* scratch) {
      stream.AddAndNorm(*settings().kernels, norm_, row, scratch);
      return scratch;
    };
    matrix_.Apply(call, normed, x.rows, settings().terms);
  }

  AdaptedMatrix matrix_;
  Index bias_, gain_;
  Norm norm_;
};

// The final gain of a rotated model, which takes no adapter.
class FloatProduct : public Operator {
 public:
  explicit FloatProduct(const Node& node)
      : Operator(node),
        matrix_(FloatSpec{.rows = node.Integer("rows"),
                          .columns = node.Integer("columns"),
                          .values = node.Integer("matrix"),
                          .transposed = true,
                          .stored = FloatForm::kFloat32,
                          .held = FloatForm::kFloat32,
                          .high_bytes = {}},
                Gating::kNone) {}

 private:
  void Load(const Call& call) override { matrix_.Pack(call.machine(), Weights(call), kAbsent); }

  void Compute(const Call& call) const override {
    const auto x = RowsOf(call, 1, matrix_.inputs());
    matrix_.Multiply(call.machine(), PlainRows(x), x.rows, 1, call.Output(0, x.rows, matrix_.outputs()));
  }

  PackedMatrix matrix_;
};

// Each row's product with one vector: a reranker's head.
class Score : public Operator {
 public:
  explicit Score(const Node& node) : Operator(node), width_(node.Integer("columns")), offset_(node.Integer("vector")) {
    Require(IsDimension(width_) && width_ % kWidestLanes == 0 && offset_ >= 0,
            "a score needs a vector and a multiple of 16 columns, not the offset {} and {}", offset_, width_);
  }

 private:
  void Load(const Call& call) override { vector_ = Weights(call).Floats(offset_, width_); }

  void Compute(const Call& call) const override {
    const auto x = RowsOf(call, 1, width_);
    float* out = call.Output(0, x.rows, 1);
    for (Index row = 0; row < x.rows; ++row)
      out[row] = settings().kernels->dot(x.data + row * width_, vector_.data(), width_);
  }

  Index width_, offset_;
  std::vector<float> vector_;
};

ExpertsSpec ExpertsOf(const Node& node) {
  return {.count = node.Integer("experts"),
          .active = node.Integer("active"),
          .normalized = node.Integer("normalized") != 0,
          .router = node.Integer("router"),
          .shared_gate = node.Integer("shared_gate"),
          .gate_up = MatrixOf(node, "gate_up_"),
          .down = MatrixOf(node, "down_")};
}

class Mixture : public Operator {
 public:
  explicit Mixture(const Node& node) : Operator(node), spec_(ExpertsOf(node)) {
    if (!settings().streamed) kept_.emplace(spec_);
  }

 private:
  void Load(const Call& call) override {
    if (kept_) kept_->Load(call.machine(), Weights(call));
  }

  void Compute(const Call& call) const override {
    std::optional<Experts> passing;
    if (!kept_) passing.emplace(spec_).Load(call.machine(), Weights(call));
    const Experts& experts = kept_ ? *kept_ : *passing;
    const auto x = RowsOf(call, 1, experts.width());
    const float* shared = call.Has(2) ? RowsOf(call, 2, x.columns, x.rows).data : nullptr;
    experts.Run(call.machine(), x.data, shared, x.rows, settings().terms, call.Output(0, x.rows, x.columns));
  }

  ExpertsSpec spec_;
  std::optional<Experts> kept_;
};

std::unique_ptr<Panels> HeadPanels(const Node& node) {
  const Index ends = node.Integer("ends", kAbsent);
  if (ends == kAbsent) return PanelsFor(MatrixOf(node));
  return std::make_unique<QuantizedPanels>(QuantizedOf(node), Derivation{ends, QuantizedOf(node, "fine_")});
}

class Head : public Operator {
 public:
  explicit Head(const Node& node)
      : Operator(node), matrix_(HeadPanels(node), Gating::kNone), count_(node.Integer("shortlist")) {
    Require(count_ >= 1 && count_ <= matrix_.outputs(), "a shortlist of {} must be no longer than the vocabulary of {}",
            count_, matrix_.outputs());
    if (node.Integer("rescored") == 0) return;
    fine_ = QuantizedOf(node, "fine_");
    Require(fine_->rows == matrix_.outputs() && fine_->columns == matrix_.inputs(),
            "the two tables differ in shape: {} x {} and {} x {}", matrix_.outputs(), matrix_.inputs(), fine_->rows,
            fine_->columns);
  }

 private:
  void Load(const Call& call) override { matrix_.Pack(call.machine(), Weights(call), kAbsent); }

  void Compute(const Call& call) const override {
    const auto x = RowsOf(call, 1, matrix_.inputs());
    float* logits = call.Output(0, x.rows, matrix_.outputs());
    matrix_.Multiply(call.machine(), PlainRows(x), x.rows, settings().terms, logits);
    std::optional<StoredMatrix> fine;
    if (fine_) fine.emplace(*fine_, Weights(call));
    const Shortlists out{.count = count_,
                         .ids = call.Output<int32_t>(1, x.rows, count_),
                         .logits = call.Output(2, x.rows, count_),
                         .bounds = call.Output(3, x.rows, 1)};
    Shortlist(call.machine(), logits, x.rows, matrix_.outputs(), {fine ? &*fine : nullptr, x.data, x.columns}, out);
  }

  PackedMatrix matrix_;
  Index count_;
  std::optional<MatrixSpec> fine_;
};

}  // namespace

Operator::Operator(const Node& node) : settings_(node.Settings()) {
  if (!settings_.record.empty()) recorder_ = std::make_unique<Recorder>(settings_.record, node.type());
}

void Operator::Run(const Tensors& tensors, const Machine& machine) {
  std::optional<Machine> recording;
  if (recorder_) recording.emplace(recorder_->Watching(machine));
  const Call call(tensors, recording ? *recording : machine);
  if (const std::lock_guard lock(loading_); !loaded_) {
    Load(call);
    loaded_ = true;
  }
  Compute(call);
}

WeightFile Operator::Weights(const Call& call) const {
  const auto bytes = call.Input<const uint8_t>(0);
  return {bytes.data, bytes.rows * bytes.columns, settings_.weights_are_mapped};
}

std::vector<Signature> Signatures() {
  using ort::kFloat, ort::kInt32, ort::kInt64, ort::kUint8;
  return {
      // The name, the inputs, the outputs, how many of the inputs are required, and the class.
      {"Embed", {kUint8, kInt64}, {kFloat}, 2, Make<Embed>},
      {"Rope", {kUint8, kInt32, kInt64}, {kFloat, kFloat}, 2, Make<Rope>},
      {"PutRows", {kUint8, kFloat, kFloat, kInt64}, {kFloat}, 4, Make<PutRows>},
      {"KeepLast", {kUint8, kFloat, kInt32}, {kFloat}, 3, Make<KeepLast>},
      {"AddNorm", {kUint8, kFloat, kFloat}, {kFloat, kFloat}, 2, Make<AddNorm>},
      {"Product", {kUint8, kFloat, kFloat, kUint8, kInt64}, {kFloat}, 2, Make<Product>},
      {"NormedProduct", {kUint8, kFloat, kFloat, kUint8, kInt64}, {kFloat, kFloat}, 2, Make<NormedProduct>},
      {"FloatProduct", {kUint8, kFloat}, {kFloat}, 2, Make<FloatProduct>},
      {"Score", {kUint8, kFloat}, {kFloat}, 2, Make<Score>},
      {"Experts", {kUint8, kFloat, kFloat}, {kFloat}, 2, Make<Mixture>},
      PagedAttentionSignature(),
      UnmaskedAttentionSignature(),
      DeltaNetSignature(),
      {"Head", {kUint8, kFloat}, {kFloat, kInt32, kFloat, kFloat}, 2, Make<Head>},
  };
}

}  // namespace qwen
