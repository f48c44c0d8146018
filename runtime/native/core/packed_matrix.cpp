#include "core/packed_matrix.h"

#include <algorithm>

#include "core/float_panels.h"
#include "core/quantized_panels.h"

namespace qwen {
namespace {

constexpr Index kRowsPerTask = 128;  // their inputs stay in a core's second cache while the panels pass

}  // namespace

std::unique_ptr<Panels> PanelsFor(const AnySpec& spec) {
  if (const auto* floats = std::get_if<FloatSpec>(&spec)) return std::make_unique<FloatPanels>(*floats);
  return std::make_unique<QuantizedPanels>(std::get<MatrixSpec>(spec));
}

PackedMatrix::PackedMatrix(std::unique_ptr<Panels> panels, Gating gating)
    : panels_(std::move(panels)), order_{panels_->rows(), gating} {
  Require(gating == Gating::kNone || rows() % kPanelRows == 0, "a gated matrix needs a multiple of 32 rows, not {}",
          rows());
}

void PackedMatrix::Pack(const Machine& machine, const WeightFile& file, Index bias_offset) {
  const std::vector<float> bias = file.Floats(bias_offset, rows());
  bias_.assign(bias.empty() ? 0 : panels_->count() * kPanelRows, 0);
  for (Index at = 0; at < static_cast<Index>(bias.size()); ++at)
    bias_[at] = bias[order_.Row(at / kPanelRows, at % kPanelRows)];
  panels_->Pack(machine, file, order_);
}

void PackedMatrix::Multiply(const Machine& machine, const RowSource& row_of, Index rows, Index terms, float* out,
                            const LowRank* adapters) const {
  MultiplyParts(machine, row_of, {rows}, terms, out, adapters != nullptr && !adapters->empty() ? adapters : nullptr);
}

void PackedMatrix::MultiplyParts(const Machine& machine, const RowSource& row_of, const std::vector<Index>& counts,
                                 Index terms, float* out, const LowRank* adapters) const {
  struct Batch {
    Index part;
    Range rows;
  };
  const auto parts = static_cast<Index>(counts.size());
  if (parts == 0) return;
  std::vector<Batch> batches;
  Index rows = 0;
  for (Index part = 0; part < parts; rows += counts[part++]) {
    for (Index done = 0; done < counts[part]; done += kRowsPerTask)
      batches.push_back({part, {rows + done, rows + std::min(done + kRowsPerTask, counts[part])}});
  }
  thread_local Scratch<uint8_t> input_space;
  const PanelInputs prepared{input_space.Take(rows * panels_->InputBytes(terms)), rows, terms};
  machine.ForEachRow(rows, [&](Index row) {
    thread_local Scratch<float> row_space;
    float* scratch = row_space.Take(2 * inputs());
    const float* x = row_of(row, scratch);
    if (adapters != nullptr) adapters->Keep(row, x);
    panels_->PutInput(machine.kernels, x, scratch, row, prepared);
  });
  if (adapters != nullptr) adapters->Project(machine);
  const Index panels = panels_->count() / parts, width = outputs() / parts;
  if (parts == 1) machine.will_read(panels_->extent());
  machine.run(static_cast<Index>(batches.size()) * panels, [&](Index task) {
    const Batch& batch = batches[task / panels];
    MultiplyPanel(machine.kernels, batch.part * panels + task % panels, prepared, batch.rows, width, adapters,
                  out + batch.rows.begin * width);
  });
}

// `out` is [rows][width], for the part that the panel is in.
void PackedMatrix::MultiplyPanel(const Kernels& kernels, Index panel, const PanelInputs& inputs, Range batch,
                                 Index width, const LowRank* adapters, float* out) const {
  const bool gated = order_.gating != Gating::kNone;
  const Index first = panel * (gated ? kGatedRows : kPanelRows) % width, rows = batch.end - batch.begin;
  const float* bias = bias_.empty() ? nullptr : &bias_[panel * kPanelRows];
  if (!gated && adapters == nullptr && first + kPanelRows <= width)
    return panels_->Multiply(kernels, panel, bias, inputs, batch, out + first, width);

  for (Index row = 0; row < rows; ++row) Prefetch(out + row * width + first, 1);  // or each store would wait
  alignas(kCacheLine) float tile[kRowsPerTask * kPanelRows];
  panels_->Multiply(kernels, panel, bias, inputs, batch, tile, kPanelRows);
  if (adapters != nullptr) {
    for (const Index lane : {Index{0}, kGatedRows})
      adapters->Add(kernels, order_.Row(panel, lane) / kGatedRows, batch, tile + lane);
  }
  if (gated) return kernels.gate(tile, rows, out + first, width);
  const Index count = std::min(kPanelRows, width - first);
  for (Index row = 0; row < rows; ++row) std::copy_n(tile + row * kPanelRows, count, out + row * width + first);
}

}  // namespace qwen
