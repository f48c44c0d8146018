#include "core/float_panels.h"

#include <algorithm>

namespace qwen {
namespace {

constexpr Index kCorrectionsAhead = 16;
// A transposed matrix has this many panels packed together, so that its file is read in long runs.
constexpr Index kPanelsAcross = 16;

template <uint16_t (*Narrow)(float), float (*Widen)(uint16_t)>
bool PackHalves(const float* column, uint8_t* line) {
  bool exact = true;
  for (Index lane = 0; lane < kPanelRows; ++lane) {
    const uint16_t half = reinterpret_cast<uint16_t*>(line)[lane] = Narrow(column[lane]);
    exact &= Widen(half) == column[lane];
  }
  return exact;
}

}  // namespace

FloatPanels::FloatPanels(const FloatSpec& spec)
    : Panels(spec.rows, spec.columns),
      spec_(spec.Checked()),
      steps_(DivideUp(spec.columns, kStepColumns)),
      plane_bytes_(PlaneBytes(count() * steps_ * LineBytes(spec.held))),
      buffer_(PlaneCount(spec.held) * plane_bytes_) {}

void FloatPanels::Pack(const Machine& machine, const WeightFile& file, const RowOrder& order) {
  Require(!spec_.transposed || order.gating != Gating::kPairs, "a stack of experts cannot be transposed");
  const StoredFloats stored(spec_, file);
  const Index together = spec_.transposed ? kPanelsAcross : 1;
  std::vector<Corrections> found(count());
  for (Index first = 0; first < count(); first += kPanelsPerRelease) {
    const Index end = std::min(first + kPanelsPerRelease, count());
    machine.run(DivideUp(end - first, together), [&](Index task) {
      const Index begin = first + task * together;
      PackPanels(machine.kernels, stored, order, {begin, std::min(begin + together, end)}, found);
    });
    stored.Release();
  }
  corrections_.clear();
  first_corrections_.clear();
  for (const Corrections& own : found) {
    first_corrections_.push_back(static_cast<Index>(corrections_.size()));
    corrections_.insert(corrections_.end(), own.begin(), own.end());
    corrections_.push_back({kNoStep, 0, 0});
  }
}

void FloatPanels::PackPanels(const Kernels& kernels, const StoredFloats& stored, const RowOrder& order, Range panels,
                             std::vector<Corrections>& found) {
  bool exact = true;
  for (Index first = 0; first < columns(); first += kBlockColumns) {
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      alignas(kCacheLine) Column block[kBlockColumns];
      ReadBlock(stored, order, panel, first, block);
      for (Index column = 0; column < kBlockColumns && first + column < columns(); column += kStepColumns)
        exact &= PackStep(kernels, block + column, panel, (first + column) / kStepColumns, found[panel]);
    }
  }
  Require(exact, "a weight has more bits than the form {} that its matrix is held in", spec_.held);
}

// From column `first` on. What lies past the matrix is a number that needs no correction, and it only meets zeros.
void FloatPanels::ReadBlock(const StoredFloats& stored, const RowOrder& order, Index panel, Index first,
                            Column* block) const {
  const Index width = std::min(kBlockColumns, columns() - first);
  const Index lanes = std::min(kPanelRows, rows() - panel * kPanelRows);
  if (width < kBlockColumns || lanes < kPanelRows) {
    const float filler = spec_.held == FloatForm::kIndexed ? FromBfloat16(spec_.high_bytes[0] << 8) : 0;
    for (Index column = 0; column < kBlockColumns; ++column) std::fill_n(block[column], kPanelRows, filler);
  }
  if (spec_.transposed) {
    for (Index lane = 0; lane < lanes; lane += kGatedRows) {
      const Index row = order.Row(panel, lane), count = std::min(kGatedRows, lanes - lane);
      for (Index column = 0; column < width; ++column) stored.ReadRun(row, first + column, count, block[column] + lane);
    }
    return;
  }
  for (Index lane = 0; lane < lanes; ++lane) {
    float run[kBlockColumns];
    stored.ReadRun(order.Row(panel, lane), first, width, run);
    for (Index column = 0; column < width; ++column) block[column][lane] = run[column];
  }
}

// False if the form would change a weight.
bool FloatPanels::PackStep(const Kernels& kernels, const Column* weights, Index panel, Index step, Corrections& found) {
  if (spec_.held == FloatForm::kIndexed) return PackIndexed(kernels, weights, panel, step, found);
  bool exact = true;
  for (Index column = 0; column < kStepColumns; ++column) {
    uint8_t* line = LinesAt(panel, step) + column * plane_bytes_;
    if (spec_.held == FloatForm::kFloat32) {
      std::memcpy(line, weights[column], sizeof(Column));
    } else if (spec_.held == FloatForm::kBfloat16) {
      exact &= PackHalves<ToBfloat16, FromBfloat16>(weights[column], line);
    } else {
      exact &= PackHalves<ToFloat16, FromFloat16>(weights[column], line);
    }
  }
  return exact;
}

bool FloatPanels::PackIndexed(const Kernels& kernels, const Column* weights, Index panel, Index step,
                              Corrections& found) {
  const Indexing result = kernels.index_step(weights[0], spec_.high_bytes.data(), LinesAt(panel, step), plane_bytes_);
  for (Index at = 0; result.needs_corrections && at < kStepColumns * kPanelRows; ++at) {
    const Index column = at / kPanelRows, lane = at % kPanelRows;
    const auto high_byte = static_cast<uint8_t>(ToBfloat16(weights[column][lane]) >> 8);
    if (std::memchr(spec_.high_bytes.data(), high_byte, kHighBytes) != nullptr) continue;
    const auto place = static_cast<uint8_t>(IndexedPlace(lane, column));
    found.push_back({static_cast<int32_t>(step), place, high_byte});
  }
  return result.is_exact;
}

Index FloatPanels::InputBytes(Index /*terms*/) const { return RoundUp(columns(), kSlabColumns) * Index{sizeof(float)}; }

void FloatPanels::PutInput(const Kernels& /*kernels*/, const float* x, float* /*scratch*/, Index row,
                           const PanelInputs& inputs) const {
  float* own = reinterpret_cast<float*>(inputs.space) + row * kSlabColumns;
  for (Index first = 0; first < columns(); first += kSlabColumns, own += inputs.rows * kSlabColumns) {
    const Index count = std::min(kSlabColumns, columns() - first);
    std::fill(std::copy_n(x + first, count, own), own + RoundUp(count, kStepColumns), 0.0F);
  }
}

void FloatPanels::Multiply(const Kernels& kernels, Index panel, const float* bias, const PanelInputs& inputs,
                           Range batch, float* out, Index out_stride) const {
  const FloatPanel weights{.lines = LinesAt(panel, 0),
                           .plane_bytes = plane_bytes_,
                           .steps = steps_,
                           .form = spec_.held,
                           .high_bytes = spec_.high_bytes.data(),
                           .corrections = &corrections_[first_corrections_[panel]],
                           .bias = bias};
  __builtin_prefetch(weights.corrections + kCorrectionsAhead);
  const FloatRows x{reinterpret_cast<const float*>(inputs.space) + batch.begin * kSlabColumns,
                    inputs.rows * kSlabColumns};
  kernels.multiply_floats(weights, x, batch.end - batch.begin, out, out_stride);
}

}  // namespace qwen
