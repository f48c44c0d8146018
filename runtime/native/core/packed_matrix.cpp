#include "core/packed_matrix.h"

#include <algorithm>
#include <cmath>

namespace qwen {
namespace {

constexpr Index kRowScaleBytes = kPanelRows * sizeof(float);
constexpr float kLargestScale = INT16_MAX;
constexpr Index kRowsPerTask = 128;  // their activations stay in a core's second cache while the panels pass
constexpr Index kPanelsPerRelease = 512;
constexpr Index kEightCodes = 8;

// Nibbles 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7: swap the middle bytes, then the middle nibbles of each half.
uint32_t InterleaveNibbles(uint32_t word) {
  const uint32_t bytes = (word ^ (word >> 8)) & 0x0000FF00;
  word ^= bytes ^ (bytes << 8);
  const uint32_t nibbles = (word ^ (word >> 4)) & 0x00F000F0;
  return word ^ nibbles ^ (nibbles << 4);
}

uint32_t WordAt(const uint8_t* bytes) {
  uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// The smallest block is half a group of 5-bit codes, so it is held in 6.
Index PanelBits(const MatrixSpec& spec) {
  return spec.used_bits == 5 && spec.block == kWidestLanes ? 6 : spec.used_bits;
}

// One lane's words of a block, from 8-bit codes that keep within 5 or 6 bits of the middle.
void PackGroups(const uint8_t* codes, Index block, Index bits, uint32_t* words) {
  const Index extra = bits - 4, parts = 8 / extra;
  const uint32_t lowest = kEachByte * (128 - (1 << (bits - 1))), high_mask = kEachByte * ((1 << extra) - 1);
  uint32_t all = 0;
  for (const uint8_t* end = codes + block; codes < end; words += (1 + parts / 2) * kPanelRows) {
    for (Index part = 0; part < parts; ++part, codes += kWordBytes) {
      const uint32_t four = WordAt(codes) - lowest;
      all |= four;
      words[0] |= ((four >> 4) & high_mask) << (part * extra);
      words[(1 + part / 2) * kPanelRows] |= (four & kLowNibbles) << (part % 2 * 4);
    }
  }
  Require((all & ~(high_mask << 4 | kLowNibbles)) == 0, "a code has more bits than the {} that its matrix is held in",
          bits);
}

// A compact file's block, as an ordinary file has it. Eight codes move apart in three steps, by halves.
template <Index Bits>
const uint8_t* Widen(const uint8_t* codes, Index block, uint8_t* out) {
  constexpr uint64_t kFours = (uint64_t{1} << 4 * Bits) - 1, kTwos = ((uint64_t{1} << 2 * Bits) - 1) * 0x100000001;
  constexpr uint64_t kOnes = ((uint64_t{1} << Bits) - 1) * 0x1000100010001;
  constexpr uint64_t kLowest = uint64_t{128 - (1 << (Bits - 1))} * 0x0101010101010101;
  for (Index first = 0; first < block; first += kEightCodes, codes += Bits) {
    uint64_t eight = WordAt(codes) | uint64_t{WordAt(codes + Bits - kWordBytes)} << 8 * (Bits - kWordBytes);
    eight = (eight & kFours) | (eight >> 4 * Bits) << 32;
    eight = (eight & kTwos) | (eight >> 2 * Bits & kTwos) << 16;
    eight = ((eight & kOnes) | (eight >> Bits & kOnes) << 8) + kLowest;
    std::memcpy(out + first, &eight, sizeof eight);
  }
  return out;
}

void QuantizeTerms(const Kernels& kernels, const MatrixSpec& spec, const float* x, Index terms, float* scratch,
                   int8_t* codes, BlockSummary* summaries) {
  kernels.quantize(x, spec.columns, spec.block, codes, summaries);
  for (Index term = 1; term < terms; ++term) {
    for (Index i = 0; i < spec.columns; ++i) {
      scratch[i] = x[i] - static_cast<float>(codes[i]) * summaries[i / spec.block].scale;
    }
    x = scratch;
    codes += spec.columns;
    summaries += spec.blocks();
    kernels.quantize(x, spec.columns, spec.block, codes, summaries);
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const MatrixSpec& spec, Gating gating)
    : spec_(spec.Checked()),
      gating_(gating),
      bits_(PanelBits(spec)),
      panels_(DivideUp(spec.rows, kPanelRows)),
      zero_bytes_(spec.zeros == kAbsent ? 0 : RoundUp(spec.blocks() * kPanelRows, kCacheLine)),
      code_bytes_(kPanelRows * spec.block * bits_ / 8),
      panel_bytes_(kRowScaleBytes + zero_bytes_ + spec.blocks() * (code_bytes_ + kPanelScaleBytes)),
      buffer_(panels_ * panel_bytes_) {
  Require(gating == Gating::kNone || spec.rows % kPanelRows == 0, "a gated matrix needs a multiple of 32 rows, not {}",
          spec.rows);
}

Index PackedMatrix::SourceRow(Index panel, Index lane) const {
  if (gating_ == Gating::kNone) return panel * kPanelRows + lane;
  const Index output = panel * kGatedRows + lane % kGatedRows, side = lane / kGatedRows;
  return gating_ == Gating::kPairs ? 2 * output + side : side * outputs() + output;
}

Panel PackedMatrix::PanelAt(Index number) const {
  const uint8_t* start = buffer_.data() + number * panel_bytes_;
  return {.row_scales = reinterpret_cast<const float*>(start),
          .zeros = zero_bytes_ > 0 ? start + kRowScaleBytes : nullptr,
          .blocks = start + kRowScaleBytes + zero_bytes_,
          .bias = bias_.empty() ? nullptr : &bias_[number * kPanelRows],
          .columns = spec_.columns,
          .block = spec_.block,
          .bits = bits_};
}

void PackedMatrix::Pack(const Machine& machine, const WeightFile& file, Index bias_offset,
                        const DerivedCodes* derived) {
  const StoredMatrix stored(spec_, file, derived == nullptr);
  const std::vector<float> bias = file.Floats(bias_offset, spec_.rows);
  if (spec_.order != kAbsent) {
    const Index length = spec_.columns * static_cast<Index>(sizeof(int32_t));
    const uint8_t* source = file.Bytes(spec_.order, length);
    order_.resize(spec_.columns);
    std::memcpy(order_.data(), source, length);
    for (const int32_t at : order_) {
      Require(at >= 0 && at < spec_.columns, "a column takes an input that is not there: {} of {}", at, spec_.columns);
    }
  }
  bias_.assign(bias.empty() ? 0 : panels_ * kPanelRows, 0);
  for (Index first = 0; first < panels_; first += kPanelsPerRelease) {
    machine.run(std::min(kPanelsPerRelease, panels_ - first), [&](Index number) {
      const Index panel = first + number;
      for (Index lane = 0; lane < kPanelRows && SourceRow(panel, lane) < spec_.rows; ++lane) {
        const Index row = SourceRow(panel, lane);
        PackRow(stored, derived != nullptr ? derived->Row(stored, row) : stored.Codes(row), row, panel, lane);
        if (!bias.empty()) bias_[panel * kPanelRows + lane] = bias[row];
      }
    });
    stored.Release();
    if (derived != nullptr) derived->Release();
  }
}

void PackedMatrix::PackRow(const StoredMatrix& stored, const uint8_t* source, Index row, Index panel, Index lane) {
  float largest = 0;
  bool finite = true;
  for (Index block = 0; block < spec_.blocks(); ++block) {
    largest = std::max(largest, std::abs(stored.Scale(row, block)));
    finite = finite && std::isfinite(stored.Scale(row, block));
  }
  const float unit = finite ? std::max(largest, kSmallestRange) / kLargestScale : NAN;
  uint8_t* start = buffer_.data() + panel * panel_bytes_;
  reinterpret_cast<float*>(start)[lane] = unit;

  const Index words = code_bytes_ / (kPanelRows * kWordBytes);
  const bool nibbles = spec_.bits == 4;
  uint8_t* target = start + kRowScaleBytes + zero_bytes_;
  for (Index block = 0; block < spec_.blocks(); ++block, target += code_bytes_ + kPanelScaleBytes) {
    uint32_t* own = reinterpret_cast<uint32_t*>(target) + lane;
    if (spec_.bits == 5 || spec_.bits == 6) {
      uint8_t wide[kLargestBlock];
      PackGroups((spec_.bits == 5 ? Widen<5> : Widen<6>)(source, spec_.block, wide), spec_.block, bits_, own);
    } else if (bits_ != spec_.bits) {
      PackGroups(source, spec_.block, bits_, own);
    } else {
      for (Index index = 0; index < words; ++index) {
        const uint32_t word = WordAt(source + index * kWordBytes);
        own[index * kPanelRows] = nibbles ? InterleaveNibbles(word) : word;
      }
    }
    source += spec_.block * spec_.bits / 8;
    const auto scale = static_cast<int16_t>(finite ? std::lrint(stored.Scale(row, block) / unit) : 0);
    reinterpret_cast<int16_t*>(target + code_bytes_)[lane] = scale;
    if (zero_bytes_ > 0) start[kRowScaleBytes + block * kPanelRows + lane] = stored.Zero(row, block);
  }
}

void PackedMatrix::Multiply(const Machine& machine, const RowSource& row_of, Index rows, Index terms, float* out,
                            const LowRank* adapters) const {
  MultiplyParts(machine, row_of, {rows}, terms, out, adapters != nullptr && !adapters->empty() ? adapters : nullptr);
}

void PackedMatrix::MultiplyParts(const Machine& machine, const RowSource& row_of, const std::vector<Index>& counts,
                                 Index terms, float* out, const LowRank* adapters) const {
  struct Batch {
    Index part, first, rows;
  };
  const auto parts = static_cast<Index>(counts.size());
  if (parts == 0) return;
  std::vector<Batch> batches;
  Index rows = 0;
  for (Index part = 0; part < parts; rows += counts[part++]) {
    for (Index done = 0; done < counts[part]; done += kRowsPerTask)
      batches.push_back({part, rows + done, std::min(kRowsPerTask, counts[part] - done)});
  }
  thread_local Scratch<int8_t> code_space;
  thread_local Scratch<BlockSummary> summary_space;
  const Index row_codes = terms * spec_.columns, row_summaries = terms * spec_.blocks();
  int8_t* codes = code_space.Take(rows * row_codes);
  BlockSummary* summaries = summary_space.Take(rows * row_summaries);
  machine.ForEachRow(rows, [&](Index row) {
    thread_local Scratch<float> row_space;
    float* scratch = row_space.Take(2 * spec_.columns);
    const float* x = row_of(row, scratch);
    if (adapters != nullptr) adapters->Keep(row, x);
    QuantizeTerms(machine.kernels, spec_, Arrange(machine.kernels, x, scratch + spec_.columns), terms, scratch,
                  codes + row * row_codes, summaries + row * row_summaries);
  });
  if (adapters != nullptr) adapters->Project(machine);
  const Index panels = panels_ / parts, width = outputs() / parts;
  if (parts == 1) machine.will_read({buffer_.data(), panels_ * panel_bytes_});
  machine.run(static_cast<Index>(batches.size()) * panels, [&](Index task) {
    const Batch& batch = batches[task / panels];
    const Activations activations{codes + batch.first * row_codes, summaries + batch.first * row_summaries, terms};
    MultiplyPanel(machine.kernels, batch.part * panels + task % panels, activations,
                  {batch.first, batch.first + batch.rows}, width, adapters, out + batch.first * width);
  });
}

// A row of inputs as the stored columns take it.
const float* PackedMatrix::Arrange(const Kernels& kernels, const float* x, float* scratch) const {
  if (!order_.empty()) {
    std::transform(order_.begin(), order_.end(), scratch, [x](int32_t at) { return x[at]; });
    x = scratch;
  }
  if (!spec_.turned) return x;
  kernels.hadamard(x, spec_.columns, spec_.block, scratch);
  return scratch;
}

// `out` is [rows][width], for the part that the panel is in.
void PackedMatrix::MultiplyPanel(const Kernels& kernels, Index panel, const Activations& activations, Range batch,
                                 Index width, const LowRank* adapters, float* out) const {
  const bool gated = gating_ != Gating::kNone;
  const Index first = panel * (gated ? kGatedRows : kPanelRows) % width, rows = batch.end - batch.begin;
  if (!gated && adapters == nullptr && first + kPanelRows <= width)
    return kernels.multiply(PanelAt(panel), activations, rows, out + first, width);

  for (Index row = 0; row < rows; ++row) Prefetch(out + row * width + first, 1);  // or each store would wait
  alignas(kCacheLine) float tile[kRowsPerTask * kPanelRows];
  kernels.multiply(PanelAt(panel), activations, rows, tile, kPanelRows);
  if (adapters != nullptr) {
    for (const Index lane : {Index{0}, kGatedRows})
      adapters->Add(kernels, SourceRow(panel, lane) / kGatedRows, batch, tile + lane);
  }
  if (gated) return kernels.gate(tile, rows, out + first, width);
  const Index count = std::min(kPanelRows, width - first);
  for (Index row = 0; row < rows; ++row) std::copy_n(tile + row * kPanelRows, count, out + row * width + first);
}

}  // namespace qwen
