#include "core/quantized_panels.h"

#include <algorithm>
#include <cmath>

#include "core/derived_codes.h"

namespace qwen {
namespace {

constexpr Index kRowScaleBytes = kPanelRows * sizeof(float);
constexpr float kLargestScale = INT16_MAX;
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

QuantizedPanels::QuantizedPanels(const MatrixSpec& spec, const std::optional<Derivation>& derivation)
    : Panels(spec.rows, spec.columns),
      spec_(spec.Checked()),
      derivation_(derivation),
      bits_(PanelBits(spec)),
      zero_bytes_(spec.zeros == kAbsent ? 0 : RoundUp(spec.blocks() * kPanelRows, kCacheLine)),
      code_bytes_(kPanelRows * spec.block * bits_ / 8),
      panel_bytes_(kRowScaleBytes + zero_bytes_ + spec.blocks() * (code_bytes_ + kPanelScaleBytes)),
      buffer_(count() * panel_bytes_) {}

void QuantizedPanels::Pack(const Machine& machine, const WeightFile& file, const RowOrder& order) {
  std::optional<DerivedCodes> derived;
  if (derivation_) derived.emplace(spec_, derivation_->ends, derivation_->fine, file);
  const StoredMatrix stored(spec_, file, !derived);
  if (spec_.order != kAbsent) {
    const Index length = spec_.columns * static_cast<Index>(sizeof(int32_t));
    const uint8_t* source = file.Bytes(spec_.order, length);
    order_.resize(spec_.columns);
    std::memcpy(order_.data(), source, length);
    for (const int32_t at : order_) {
      Require(at >= 0 && at < spec_.columns, "a column takes an input that is not there: {} of {}", at, spec_.columns);
    }
  }
  for (Index first = 0; first < count(); first += kPanelsPerRelease) {
    machine.run(std::min(kPanelsPerRelease, count() - first), [&](Index number) {
      const Index panel = first + number;
      for (Index lane = 0; lane < kPanelRows && order.Row(panel, lane) < spec_.rows; ++lane) {
        const Index row = order.Row(panel, lane);
        PackRow(stored, derived ? derived->Row(stored, row) : stored.Codes(row), row, panel, lane);
      }
    });
    stored.Release();
    if (derived) derived->Release();
  }
}

void QuantizedPanels::PackRow(const StoredMatrix& stored, const uint8_t* source, Index row, Index panel, Index lane) {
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

Index QuantizedPanels::InputBytes(Index terms) const {
  return terms * (spec_.columns + spec_.blocks() * Index{sizeof(BlockSummary)});
}

int8_t* QuantizedPanels::CodesOf(const PanelInputs& inputs, Index row) const {
  return reinterpret_cast<int8_t*>(inputs.space) + row * inputs.terms * spec_.columns;
}

BlockSummary* QuantizedPanels::SummariesOf(const PanelInputs& inputs, Index row) const {
  return reinterpret_cast<BlockSummary*>(CodesOf(inputs, inputs.rows)) + row * inputs.terms * spec_.blocks();
}

void QuantizedPanels::PutInput(const Kernels& kernels, const float* x, float* scratch, Index row,
                               const PanelInputs& inputs) const {
  QuantizeTerms(kernels, spec_, Arrange(kernels, x, scratch + spec_.columns), inputs.terms, scratch,
                CodesOf(inputs, row), SummariesOf(inputs, row));
}

// A row of inputs as the stored columns take it.
const float* QuantizedPanels::Arrange(const Kernels& kernels, const float* x, float* scratch) const {
  if (!order_.empty()) {
    std::transform(order_.begin(), order_.end(), scratch, [x](int32_t at) { return x[at]; });
    x = scratch;
  }
  if (!spec_.turned) return x;
  kernels.hadamard(x, spec_.columns, spec_.block, scratch);
  return scratch;
}

void QuantizedPanels::Multiply(const Kernels& kernels, Index panel, const float* bias, const PanelInputs& inputs,
                               Range batch, float* out, Index out_stride) const {
  const uint8_t* start = buffer_.data() + panel * panel_bytes_;
  const Panel weights{.row_scales = reinterpret_cast<const float*>(start),
                      .zeros = zero_bytes_ > 0 ? start + kRowScaleBytes : nullptr,
                      .blocks = start + kRowScaleBytes + zero_bytes_,
                      .bias = bias,
                      .columns = spec_.columns,
                      .block = spec_.block,
                      .bits = bits_};
  const Activations activations{CodesOf(inputs, batch.begin), SummariesOf(inputs, batch.begin), inputs.terms};
  kernels.multiply(weights, activations, batch.end - batch.begin, out, out_stride);
}

}  // namespace qwen
