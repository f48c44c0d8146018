#include "core/quantized_panels.h"

#include <algorithm>
#include <cmath>

#include "core/derived_codes.h"

namespace qwen {
namespace {

constexpr float kLargestScale = INT16_MAX;

// Nibbles 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7: swap the middle bytes, then the middle nibbles of each half.
uint32_t InterleaveNibbles(uint32_t word) {
  const uint32_t bytes = (word ^ (word >> 8)) & 0x0000FF00;
  word ^= bytes ^ (bytes << 8);
  const uint32_t nibbles = (word ^ (word >> 4)) & 0x00F000F0;
  return word ^ nibbles ^ (nibbles << 4);
}

// The smallest block is half a group of 4- or 5-bit codes, so it is held in 6.
Index PanelBits(const MatrixSpec& spec) { return spec.block < GroupColumns(spec.used_bits) ? 6 : spec.used_bits; }

// Of one row.
Index BytesBesideCodes(const MatrixSpec& spec) {
  return static_cast<Index>(sizeof(float) + spec.blocks() * (sizeof(int16_t) + (spec.zeros == kAbsent ? 0 : 1)));
}

// One lane's words of a block, from 8-bit codes that keep within 5 or 6 bits of the middle.
void PackGroups(const uint8_t* codes, Index block, Index bits, Index plane_words, uint32_t* words) {
  const Index extra = bits - 4, parts = 8 / extra;
  const uint32_t lowest = kEachByte * (128 - (1 << (bits - 1))), high_mask = kEachByte * ((1 << extra) - 1);
  uint32_t all = 0;
  for (const uint8_t* end = codes + block; codes < end; words += kPanelRows) {
    for (Index part = 0; part < parts; ++part, codes += kWordBytes) {
      const uint32_t four = WordAt(codes) - lowest;
      all |= four;
      words[0] |= ((four >> 4) & high_mask) << (part * extra);
      words[(1 + part / 2) * plane_words] |= (four & kLowNibbles) << (part % 2 * 4);
    }
  }
  Require((all & ~(high_mask << 4 | kLowNibbles)) == 0, "a code has more bits than the {} that its matrix is held in",
          bits);
}

// One lane's words of a block of 4 or 8 bits.
void CopyGroups(const uint8_t* codes, Index block, Index bits, Index plane_words, uint32_t* words) {
  for (const uint8_t* end = codes + block * bits / 8; codes < end; words += kPanelRows) {
    for (Index plane = 0; plane < GroupWords(8); ++plane, codes += kWordBytes)
      words[plane * plane_words] = bits == 4 ? InterleaveNibbles(WordAt(codes)) : WordAt(codes);
  }
}

int32_t QuantizeTerms(const Kernels& kernels, const MatrixSpec& spec, const float* x, Index terms, float* scratch,
                      int8_t* codes, BlockSummary* summaries) {
  int32_t heaviest = kernels.quantize(x, spec.columns, spec.block, codes, summaries);
  for (Index term = 1; term < terms; ++term) {
    for (Index i = 0; i < spec.columns; ++i) {
      scratch[i] = x[i] - static_cast<float>(codes[i]) * summaries[i / spec.block].scale;
    }
    x = scratch;
    codes += spec.columns;
    summaries += spec.blocks();
    heaviest = std::max(heaviest, kernels.quantize(x, spec.columns, spec.block, codes, summaries));
  }
  return heaviest;
}

}  // namespace

QuantizedPanels::QuantizedPanels(const MatrixSpec& spec, const std::optional<Derivation>& derivation)
    : Panels(spec.rows, spec.columns),
      spec_(spec.Checked()),
      derivation_(derivation),
      bits_(PanelBits(spec)),
      panel_bytes_(spec.columns / GroupColumns(bits_) * kWordRowBytes),
      plane_bytes_(PlaneBytes(count() * panel_bytes_)),
      buffer_(GroupWords(bits_) * plane_bytes_ + count() * kPanelRows * BytesBesideCodes(spec)),
      row_scales_(reinterpret_cast<float*>(buffer_.data() + GroupWords(bits_) * plane_bytes_)),
      scales_(reinterpret_cast<int16_t*>(row_scales_ + count() * kPanelRows)),
      zeros_(spec.zeros == kAbsent ? nullptr
                                   : reinterpret_cast<uint8_t*>(scales_ + count() * spec.blocks() * kPanelRows)) {}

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
  row_scales_[panel * kPanelRows + lane] = unit;

  const Index plane_words = plane_bytes_ / kWordBytes, block_words = spec_.block / GroupColumns(bits_) * kPanelRows;
  const Index zero_shift = (1 << (bits_ - 1)) - (1 << (spec_.bits - 1));  // where codes are held wider than stored
  uint32_t* words = reinterpret_cast<uint32_t*>(buffer_.data() + panel * panel_bytes_) + lane;
  for (Index block = 0; block < spec_.blocks(); ++block, words += block_words, source += spec_.block * spec_.bits / 8) {
    if (bits_ == 4 || bits_ == 8) {
      CopyGroups(source, spec_.block, bits_, plane_words, words);
    } else {
      uint8_t wide[kLargestBlock];
      const uint8_t* bytes = spec_.bits == 8 ? source : WidenCodes(source, spec_.block, spec_.bits, wide);
      PackGroups(bytes, spec_.block, bits_, plane_words, words);
    }
    const Index at = (panel * spec_.blocks() + block) * kPanelRows + lane;
    scales_[at] = static_cast<int16_t>(finite ? std::lrint(stored.Scale(row, block) / unit) : 0);
    if (zeros_ != nullptr) zeros_[at] = stored.Zero(row, block) + zero_shift;
  }
}

Index QuantizedPanels::InputBytes(Index terms) const {
  return terms * (spec_.columns + spec_.blocks() * Index{sizeof(BlockSummary)}) + Index{sizeof(int32_t)};
}

int8_t* QuantizedPanels::CodesOf(const PanelInputs& inputs, Index row) const {
  return reinterpret_cast<int8_t*>(inputs.space) + row * inputs.terms * spec_.columns;
}

BlockSummary* QuantizedPanels::SummariesOf(const PanelInputs& inputs, Index row) const {
  return reinterpret_cast<BlockSummary*>(CodesOf(inputs, inputs.rows)) + row * inputs.terms * spec_.blocks();
}

int32_t* QuantizedPanels::HeaviestHalves(const PanelInputs& inputs) const {
  return reinterpret_cast<int32_t*>(SummariesOf(inputs, inputs.rows));
}

void QuantizedPanels::PutInput(const Kernels& kernels, const float* x, float* scratch, Index row,
                               const PanelInputs& inputs) const {
  HeaviestHalves(inputs)[row] = QuantizeTerms(kernels, spec_, Arrange(kernels, x, scratch + spec_.columns),
                                              inputs.terms, scratch, CodesOf(inputs, row), SummariesOf(inputs, row));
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
  const Index first_block = panel * spec_.blocks() * kPanelRows;
  const Panel weights{.words = buffer_.data() + panel * panel_bytes_,
                      .plane_bytes = plane_bytes_,
                      .scales = scales_ + first_block,
                      .zeros = zeros_ != nullptr ? zeros_ + first_block : nullptr,
                      .row_scales = row_scales_ + panel * kPanelRows,
                      .bias = bias,
                      .columns = spec_.columns,
                      .block = spec_.block,
                      .bits = bits_};
  const int32_t* halves = HeaviestHalves(inputs);
  const Activations activations{CodesOf(inputs, batch.begin), SummariesOf(inputs, batch.begin), inputs.terms,
                                *std::max_element(halves + batch.begin, halves + batch.end)};
  kernels.multiply(weights, activations, batch.end - batch.begin, out, out_stride);
}

}  // namespace qwen
