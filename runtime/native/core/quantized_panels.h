// A quantized matrix in panels (see Panel). Its inputs are rounded to 8 bits, in one term or several.
#pragma once

#include <optional>
#include <vector>

#include "core/panels.h"
#include "core/stored_matrix.h"

namespace qwen {

// Of a compact file's coarse table: see DerivedCodes.
struct Derivation {
  Index ends;
  MatrixSpec fine;
};

class QuantizedPanels : public Panels {
 public:
  explicit QuantizedPanels(const MatrixSpec& spec, const std::optional<Derivation>& derivation = {});

  void Pack(const Machine& machine, const WeightFile& file, const RowOrder& order) override;
  [[nodiscard]] Extent extent() const override { return {buffer_.data(), count() * panel_bytes_, GroupWords(bits_)}; }

  [[nodiscard]] Index InputBytes(Index terms) const override;
  void PutInput(const Kernels& kernels, const float* x, float* scratch, Index row,
                const PanelInputs& inputs) const override;
  void Multiply(const Kernels& kernels, Index panel, const float* bias, const PanelInputs& inputs, Range batch,
                float* out, Index out_stride) const override;

 private:
  void PackRow(const StoredMatrix& stored, const uint8_t* source, Index row, Index panel, Index lane);
  const float* Arrange(const Kernels& kernels, const float* x, float* scratch) const;
  // All rows' codes come first, then their summaries, and then each one's heaviest half.
  [[nodiscard]] int8_t* CodesOf(const PanelInputs& inputs, Index row) const;
  [[nodiscard]] BlockSummary* SummariesOf(const PanelInputs& inputs, Index row) const;
  [[nodiscard]] int32_t* HeaviestHalves(const PanelInputs& inputs) const;

  MatrixSpec spec_;
  std::optional<Derivation> derivation_;
  Index bits_;
  Index panel_bytes_, plane_bytes_;  // of one panel in a plane, and of a whole plane
  Buffer buffer_;                    // the planes, and then these three
  float* row_scales_;
  int16_t* scales_;
  uint8_t* zeros_;
  std::vector<int32_t> order_;
};

}  // namespace qwen
