// A quantized matrix in panels (see Panel), and its product with rows of floats.
#pragma once

#include <vector>

#include "core/memory.h"
#include "core/stored_matrix.h"

namespace qwen {

class PackedMatrix {
 public:
  // The first half of a gated matrix's rows gates the second. Each of its panels holds 16 rows of either half.
  PackedMatrix(const MatrixSpec& spec, bool gated);

  void Pack(const Machine& machine, const WeightFile& file, Index bias_offset);

  // row_of(row, scratch) gives a row of inputs, for which it may use `scratch`.
  // One term rounds them to 8 bits, and three make the product as exact as floats are.
  using RowSource = std::function<const float*(Index row, float* scratch)>;
  void Multiply(const Machine& machine, const RowSource& row_of, Index rows, Index terms, float* out) const;

  [[nodiscard]] Index inputs() const { return spec_.columns; }
  [[nodiscard]] Index outputs() const { return gated_ ? spec_.rows / 2 : spec_.rows; }

 private:
  [[nodiscard]] Index SourceRow(Index panel, Index lane) const;
  [[nodiscard]] Panel PanelAt(Index number) const;
  void PackRow(const StoredMatrix& stored, Index row, Index panel, Index lane);
  void MultiplyPanel(const Kernels& kernels, Index panel, const Activations& activations, Index rows, float* out) const;

  MatrixSpec spec_;
  bool gated_;
  Index panels_, zero_bytes_, code_bytes_, panel_bytes_;
  Buffer buffer_;
  std::vector<float> bias_;  // in the panels' order
};

}  // namespace qwen
