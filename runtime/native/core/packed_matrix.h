// A matrix in panels, quantized or not, and its product with rows of floats.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "core/adapters.h"
#include "core/panels.h"
#include "core/stored_floats.h"
#include "core/stored_matrix.h"

namespace qwen {

using AnySpec = std::variant<MatrixSpec, FloatSpec>;

std::unique_ptr<Panels> PanelsFor(const AnySpec& spec);

class PackedMatrix {
 public:
  PackedMatrix(std::unique_ptr<Panels> panels, Gating gating);
  PackedMatrix(const AnySpec& spec, Gating gating) : PackedMatrix(PanelsFor(spec), gating) {}

  void Pack(const Machine& machine, const WeightFile& file, Index bias_offset);

  // row_of(row, scratch) gives a row of inputs, for which it may use `scratch`.
  // For quantized weights, one term rounds them to 8 bits, and three make the product as exact as floats are.
  using RowSource = std::function<const float*(Index row, float* scratch)>;
  void Multiply(const Machine& machine, const RowSource& row_of, Index rows, Index terms, float* out,
                const LowRank* adapters = nullptr) const;
  // The matrix as equal parts, each of whole panels. The first counts[0] rows go through the first part, and so on.
  void MultiplyParts(const Machine& machine, const RowSource& row_of, const std::vector<Index>& counts, Index terms,
                     float* out, const LowRank* adapters = nullptr) const;

  [[nodiscard]] Index rows() const { return order_.rows; }
  [[nodiscard]] Index inputs() const { return panels_->columns(); }
  [[nodiscard]] Index outputs() const { return order_.gating != Gating::kNone ? rows() / 2 : rows(); }

 private:
  void MultiplyPanel(const Kernels& kernels, Index panel, const PanelInputs& inputs, Range batch, Index width,
                     const LowRank* adapters, float* out) const;

  std::unique_ptr<Panels> panels_;
  RowOrder order_;
  std::vector<float> bias_;  // in the panels' order
};

}  // namespace qwen
