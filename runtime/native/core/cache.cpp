#include "core/cache.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/bfloat16.h"
#include "kernels/scale_code.h"

namespace qwen {
namespace {

constexpr float kOrdinaryRange = 3;  // of a channel within a page, in median sizes of a pair

constexpr float kLargestHalf = 65504;  // the 16-bit cache has a half's range
// Both leave room for rounding, and for a scale's bit. The length's limit is the root of 2^31.
constexpr float kLargestCode = kLargestInt16 - 2, kLongestCodes = 46300;

template <typename Stored>
void Place(const Tile& tile, Index slot, Index head_dim, const Stored* key, const Stored* value) {
  constexpr Index kTogether = std::is_integral_v<Stored> ? 2 : 1, kRows = kPageTokens / kTogether;
  Stored* keys = tile.keys<Stored>() + slot * kTogether;
  Stored* values = tile.values<Stored>() + slot % kRows * kTogether * head_dim + slot / kRows;
  for (Index channel = 0; channel < head_dim; channel += kTogether) {
    std::memcpy(keys + channel * kPageTokens, key + channel, kTogether * sizeof(Stored));
  }
  for (Index channel = 0; channel < head_dim; ++channel) values[channel * kTogether] = value[channel];
}

bool FitsHalves(Sizes sizes) { return sizes.largest <= kLargestHalf && std::isfinite(sizes.squares); }

// Moves a rounded number, if need be, to its nearest neighbour with this lowest bit.
int16_t WithLowestBit(int16_t code, float unrounded, int32_t bit) {
  const int away = (code ^ bit) & 1;
  return static_cast<int16_t>(code + (unrounded < static_cast<float>(code) ? -away : away));
}

}  // namespace

float PairGain(const std::vector<float>& gains, std::array<Index, 2> channels) {
  return std::max({kSmallestRange, std::abs(gains[channels[0]]), std::abs(gains[channels[1]])});
}

float SmallestStep(Sizes sizes) {
  if (!std::isfinite(sizes.squares)) return NAN;
  return std::max({std::sqrt(sizes.squares) / kLongestCodes, sizes.largest / kLargestCode, kSmallestRange});
}

TileWriter::TileWriter(Element element, Index head_dim, std::vector<float> frequencies,
                       const std::vector<float>& key_gains)
    : element_(element), head_dim_(head_dim), frequencies_(std::move(frequencies)), pair_gains_(head_dim / 2, 1) {
  for (Index pair = 0; !key_gains.empty() && pair < head_dim / 2; ++pair) {
    pair_gains_[pair] = PairGain(key_gains, ChannelsOf(pair, static_cast<Index>(frequencies_.size())));
  }
}

void TileWriter::Write(const Kernels& kernels, const Tile& tile, Index slot, const float* key,
                       const float* value) const {
  if (element_ == Element::kFloat) return Place(tile, slot, head_dim_, key, value);
  if (element_ == Element::kInt8) return WriteInt8(kernels, tile, slot, key, value);
  WriteInt16(kernels, tile, slot, key, value);
}

void TileWriter::WriteInt16(const Kernels& kernels, const Tile& tile, Index slot, const float* key,
                            const float* value) const {
  const Sizes key_sizes = kernels.measure(key, head_dim_), value_sizes = kernels.measure(value, head_dim_);
  const int32_t scales[] = {FitsHalves(key_sizes) ? ToScaleCode(SmallestStep(key_sizes)) : kNanScale,
                            FitsHalves(value_sizes) ? ToScaleCode(value_sizes.largest / kLargestValue) : kNanScale};
  const float key_factor = 1 / FromScaleCode(scales[0]);
  int16_t key_codes[kLargestHead], value_codes[kLargestHead];
  kernels.to_int16(key, key_factor, head_dim_, key_codes);
  kernels.to_int16(value, 1 / FromScaleCode(scales[1]), head_dim_, value_codes);
  for (int channel = 0; channel < 2 * kScaleBits; ++channel) {
    const int32_t bit = scales[channel % 2] >> (channel / 2);
    key_codes[channel] = WithLowestBit(key_codes[channel], key[channel] * key_factor, bit);
  }
  Place(tile, slot, head_dim_, key_codes, value_codes);
}

// A few pairs of key channels are huge, from a bias or a gain, and would take the whole of an 8-bit grid.
// Where RoPE turns such a pair slowly it hardly changes within a page, so only its distance from the page's first key
// is stored. Each pair's grid is then stretched to as far as it can be expected to go.
void TileWriter::ChooseKeyGrid(const Tile& tile, const float* first_key) const {
  const Index half = head_dim_ / 2, turned = static_cast<Index>(frequencies_.size());
  float sizes[kLargestHead / 2], ranked[kLargestHead / 2];
  for (Index pair = 0; pair < half; ++pair) {
    const auto [first, second] = ChannelsOf(pair, turned);
    sizes[pair] = std::hypot(first_key[first], first_key[second]);
    const float size = sizes[pair] / pair_gains_[pair];
    ranked[pair] = std::isnan(size) ? 0 : size;  // NaN cannot be sorted; it reaches the key scale instead
  }
  std::nth_element(ranked, ranked + half / 2, ranked + half);
  const float ordinary = kOrdinaryRange * ranked[half / 2];
  for (Index pair = 0; pair < half; ++pair) {
    // In radians over a page.
    const float turn = pair < turned ? frequencies_[pair] * kPageTokens : 0;
    const float spread = std::max(ordinary * pair_gains_[pair], sizes[pair] * std::min(turn, 1.0F));
    for (const Index channel : ChannelsOf(pair, turned)) {
      tile.centres()[channel] = ToBfloat16(turn < 1 ? first_key[channel] : 0);
      tile.spreads()[channel] = ToBfloat16(spread > kSmallestRange ? spread : 1);
    }
  }
}

void TileWriter::WriteInt8(const Kernels& kernels, const Tile& tile, Index slot, const float* key,
                           const float* value) const {
  if (slot == 0) ChooseKeyGrid(tile, key);
  float distance[kLargestHead];
  for (Index channel = 0; channel < head_dim_; ++channel) {
    distance[channel] = (key[channel] - FromBfloat16(tile.centres()[channel])) / FromBfloat16(tile.spreads()[channel]);
  }
  int8_t key_codes[kLargestHead], value_codes[kLargestHead];
  BlockSummary key_summary{}, value_summary{};
  kernels.quantize(distance, head_dim_, head_dim_, key_codes, &key_summary);
  kernels.quantize(value, head_dim_, head_dim_, value_codes, &value_summary);
  Place(tile, slot, head_dim_, key_codes, value_codes);
  tile.scales()->keys[slot] = key_summary.scale;
  tile.scales()->values[slot] = value_summary.scale;
}

}  // namespace qwen
