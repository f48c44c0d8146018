#include "core/cache.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/bfloat16.h"

namespace qwen {
namespace {

constexpr float kOrdinaryRange = 3;  // of a channel within a page, in median sizes of a pair

template <typename Value>
void Place(const Tile& tile, Index slot, Index head_dim, const Value* key, const Value* value) {
  Value* keys = reinterpret_cast<Value*>(tile.keys()) + slot;
  for (Index channel = 0; channel < head_dim; ++channel) keys[channel * kPageTokens] = key[channel];
  std::copy_n(value, head_dim, reinterpret_cast<Value*>(tile.values()) + slot * head_dim);
}

}  // namespace

TileWriter::TileWriter(Element element, Index head_dim, std::vector<float> frequencies,
                       const std::vector<float>& key_gains)
    : element_(element), head_dim_(head_dim), frequencies_(std::move(frequencies)), pair_gains_(head_dim / 2, 1) {
  for (Index pair = 0; !key_gains.empty() && pair < head_dim / 2; ++pair) {
    const auto [first, second] = ChannelsOf(pair);
    pair_gains_[pair] = std::max({kSmallestRange, std::abs(key_gains[first]), std::abs(key_gains[second])});
  }
}

// Channels that RoPE does not turn are paired with their neighbours.
std::array<Index, 2> TileWriter::ChannelsOf(Index pair) const {
  const auto turned = static_cast<Index>(frequencies_.size());
  return pair < turned ? std::array{pair, pair + turned} : std::array{2 * pair, 2 * pair + 1};
}

void TileWriter::Write(const Kernels& kernels, const Tile& tile, Index slot, const float* key,
                       const float* value) const {
  if (element_ == Element::kFloat) return Place(tile, slot, head_dim_, key, value);
  if (element_ == Element::kInt8) return WriteInt8(kernels, tile, slot, key, value);
  uint16_t half_key[kLargestHead], half_value[kLargestHead];
  kernels.to_halves(key, head_dim_, half_key);
  kernels.to_halves(value, head_dim_, half_value);
  Place(tile, slot, head_dim_, half_key, half_value);
}

// A few pairs of key channels are huge, from a bias or a gain, and would take the whole of an 8-bit grid.
// Where RoPE turns such a pair slowly it hardly changes within a page, so only its distance from the page's first key
// is stored. Each pair's grid is then stretched to as far as it can be expected to go.
void TileWriter::ChooseKeyGrid(const Tile& tile, const float* first_key) const {
  const Index half = head_dim_ / 2;
  float sizes[kLargestHead / 2], ranked[kLargestHead / 2];
  for (Index pair = 0; pair < half; ++pair) {
    const auto [first, second] = ChannelsOf(pair);
    sizes[pair] = std::hypot(first_key[first], first_key[second]);
    const float size = sizes[pair] / pair_gains_[pair];
    ranked[pair] = std::isnan(size) ? 0 : size;  // NaN cannot be sorted; it reaches the key scale instead
  }
  std::nth_element(ranked, ranked + half / 2, ranked + half);
  const float ordinary = kOrdinaryRange * ranked[half / 2];
  for (Index pair = 0; pair < half; ++pair) {
    // In radians over a page.
    const float turn = pair < static_cast<Index>(frequencies_.size()) ? frequencies_[pair] * kPageTokens : 0;
    const float spread = std::max(ordinary * pair_gains_[pair], sizes[pair] * std::min(turn, 1.0F));
    for (const Index channel : ChannelsOf(pair)) {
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
  tile.key_scales()[slot] = key_summary.scale;
  tile.value_scales()[slot] = value_summary.scale;
}

}  // namespace qwen
