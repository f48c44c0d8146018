// An unquantized matrix in panels (see FloatPanel), in a form that keeps every bit of every weight.
#pragma once

#include <vector>

#include "core/panels.h"
#include "core/stored_floats.h"

namespace qwen {

class FloatPanels : public Panels {
 public:
  explicit FloatPanels(const FloatSpec& spec);

  void Pack(const Machine& machine, const WeightFile& file, const RowOrder& order) override;
  [[nodiscard]] Extent extent() const override {
    return {buffer_.data(), count() * steps_ * LineBytes(spec_.held), PlaneCount(spec_.held)};
  }

  [[nodiscard]] Index InputBytes(Index terms) const override;
  void PutInput(const Kernels& kernels, const float* x, float* scratch, Index row,
                const PanelInputs& inputs) const override;
  void Multiply(const Kernels& kernels, Index panel, const float* bias, const PanelInputs& inputs, Range batch,
                float* out, Index out_stride) const override;

 private:
  static constexpr Index kBlockColumns = 32;
  using Column = float[kPanelRows];
  using Corrections = std::vector<Correction>;

  [[nodiscard]] uint8_t* LinesAt(Index panel, Index step) const {
    return buffer_.data() + (panel * steps_ + step) * LineBytes(spec_.held);
  }
  void PackPanels(const Kernels& kernels, const StoredFloats& stored, const RowOrder& order, Range panels,
                  std::vector<Corrections>& found);
  void ReadBlock(const StoredFloats& stored, const RowOrder& order, Index panel, Index first, Column* block) const;
  bool PackStep(const Kernels& kernels, const Column* weights, Index panel, Index step, Corrections& found);
  bool PackIndexed(const Kernels& kernels, const Column* weights, Index panel, Index step, Corrections& found);

  FloatSpec spec_;
  Index steps_, plane_bytes_;
  Buffer buffer_;
  Corrections corrections_;               // of all panels, in one piece so that they are a stream too
  std::vector<Index> first_corrections_;  // by panel
};

}  // namespace qwen
