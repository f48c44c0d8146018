// A quantized matrix in panels (see Panel), and its product with rows of floats.
#pragma once

#include <vector>

#include "core/adapters.h"
#include "core/derived_codes.h"
#include "core/memory.h"
#include "core/stored_matrix.h"

namespace qwen {

// Which rows of a matrix gate which: its first half the second, or each even row the next.
enum class Gating { kNone, kHalves, kPairs };

class PackedMatrix {
 public:
  // Each panel of a gated matrix holds 16 gates, and then the rows that they gate.
  PackedMatrix(const MatrixSpec& spec, Gating gating);

  void Pack(const Machine& machine, const WeightFile& file, Index bias_offset, const DerivedCodes* derived = nullptr);

  // row_of(row, scratch) gives a row of inputs, for which it may use `scratch`.
  // One term rounds them to 8 bits, and three make the product as exact as floats are.
  using RowSource = std::function<const float*(Index row, float* scratch)>;
  void Multiply(const Machine& machine, const RowSource& row_of, Index rows, Index terms, float* out,
                const LowRank* adapters = nullptr) const;
  // The matrix as equal parts, each of whole panels. The first counts[0] rows go through the first part, and so on.
  void MultiplyParts(const Machine& machine, const RowSource& row_of, const std::vector<Index>& counts, Index terms,
                     float* out, const LowRank* adapters = nullptr) const;

  [[nodiscard]] Index rows() const { return spec_.rows; }
  [[nodiscard]] Index inputs() const { return spec_.columns; }
  [[nodiscard]] Index outputs() const { return gating_ != Gating::kNone ? spec_.rows / 2 : spec_.rows; }

 private:
  [[nodiscard]] Index SourceRow(Index panel, Index lane) const;
  [[nodiscard]] Panel PanelAt(Index number) const;
  void PackRow(const StoredMatrix& stored, const uint8_t* source, Index row, Index panel, Index lane);
  const float* Arrange(const Kernels& kernels, const float* x, float* scratch) const;
  void MultiplyPanel(const Kernels& kernels, Index panel, const Activations& activations, Range batch, Index width,
                     const LowRank* adapters, float* out) const;

  MatrixSpec spec_;
  Gating gating_;
  Index bits_, panels_, zero_bytes_, code_bytes_, panel_bytes_;
  Buffer buffer_;
  std::vector<float> bias_;  // in the panels' order
  std::vector<int32_t> order_;
};

}  // namespace qwen
