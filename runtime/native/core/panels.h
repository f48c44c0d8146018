// A matrix's weights in panels of 32 rows, as one kind of kernel reads them. PackedMatrix does all that kinds share.
#pragma once

#include "core/memory.h"

namespace qwen {

// Which rows of a matrix gate which: its first half the second, or each even row the next.
enum class Gating { kNone, kHalves, kPairs };

// Each panel of a gated matrix holds 16 gates, and then the rows that they gate.
struct RowOrder {
  Index rows;
  Gating gating;

  // Past the last row, for the spare lanes of the last panel.
  [[nodiscard]] Index Row(Index panel, Index lane) const {
    if (gating == Gating::kNone) return panel * kPanelRows + lane;
    const Index output = panel * kGatedRows + lane % kGatedRows, side = lane / kGatedRows;
    return gating == Gating::kPairs ? 2 * output + side : side * rows / 2 + output;
  }
};

// Rows of inputs, in whatever form the panels' kernel takes.
struct PanelInputs {
  uint8_t* space;
  Index rows, terms;
};

class Panels {
 public:
  Panels(Index rows, Index columns) : rows_(rows), columns_(columns) {
    Require(IsDimension(rows) && IsDimension(columns), "a matrix of {} x {} is out of range", rows, columns);
  }
  virtual ~Panels() = default;

  virtual void Pack(const Machine& machine, const WeightFile& file, const RowOrder& order) = 0;
  [[nodiscard]] virtual Extent extent() const = 0;

  [[nodiscard]] virtual Index InputBytes(Index terms) const = 0;  // of a row
  // `scratch` has room for two rows, and x may be the first.
  virtual void PutInput(const Kernels& kernels, const float* x, float* scratch, Index row,
                        const PanelInputs& inputs) const = 0;
  // out[row * out_stride + lane], for the rows of the batch. The bias is 32 floats, or null.
  virtual void Multiply(const Kernels& kernels, Index panel, const float* bias, const PanelInputs& inputs, Range batch,
                        float* out, Index out_stride) const = 0;

  [[nodiscard]] Index rows() const { return rows_; }
  [[nodiscard]] Index columns() const { return columns_; }
  [[nodiscard]] Index count() const { return DivideUp(rows_, kPanelRows); }

 protected:
  static constexpr Index kPanelsPerRelease = 512;  // after packing this many, their part of the file may leave memory

 private:
  Index rows_, columns_;
};

}  // namespace qwen
