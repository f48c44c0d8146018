// The paged cache of keys and values. The host owns the memory, as uint8[pages][page bytes].
//
//   page           for each layer, for each KV head: a tile of 32 positions
//   float tile     keys [channel][32]         |  values [32][channel]
//   integer tile   keys [channel / 2][32][2]  |  values [16][channel][2]
//
// Keys are transposed so that each lane of a score vector is one position. Integers are multiplied two at a time, so
// a key's channels lie in pairs, and so do the values at p and p + 16. Each key and each value has a scale of its own.
// A 16-bit tile keeps those in its keys' lowest bits, as attention_types.h says. An int8 tile goes on with
//
//   key scales float[32]  |  value scales float[32]  |  centres bfloat16[channel]  |  spreads bfloat16[channel]
//
// where a value is code * value scale, and a key is centre + code * spread * key scale.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/common.h"

namespace qwen {

class Tile {
 public:
  Tile(uint8_t* start, Index head_dim, Element element) : start_(start), head_dim_(head_dim), element_(element) {}

  static Index Bytes(Index head_dim, Element element) {
    return 2 * HalfBytes(head_dim, element) + (element == Element::kInt8 ? ExtraBytes(head_dim) : 0);
  }

  template <typename Stored>
  [[nodiscard]] Stored* keys() const {
    return reinterpret_cast<Stored*>(start_);
  }
  template <typename Stored>
  [[nodiscard]] Stored* values() const {
    return keys<Stored>() + kPageTokens * head_dim_;
  }
  [[nodiscard]] TileScales* scales() const {
    return reinterpret_cast<TileScales*>(start_ + 2 * HalfBytes(head_dim_, element_));
  }
  [[nodiscard]] uint16_t* centres() const { return reinterpret_cast<uint16_t*>(scales() + 1); }
  [[nodiscard]] uint16_t* spreads() const { return centres() + head_dim_; }

 private:
  static Index HalfBytes(Index head_dim, Element element) {
    return kPageTokens * head_dim * (element == Element::kFloat ? 4 : element == Element::kHalf ? 2 : 1);
  }
  static Index ExtraBytes(Index head_dim) {
    return static_cast<Index>(sizeof(TileScales) + 2 * head_dim * sizeof(uint16_t));
  }

  uint8_t* start_;
  Index head_dim_;
  Element element_;
};

// RoPE turns a head's first pairs. The other channels are paired with their neighbours.
inline std::array<Index, 2> ChannelsOf(Index pair, Index turned_pairs) {
  return pair < turned_pairs ? std::array{pair, pair + turned_pairs} : std::array{2 * pair, 2 * pair + 1};
}

float PairGain(const std::vector<float>& gains, std::array<Index, 2> channels);

// The smallest step on which to round a query or a key to 16 bits. It bounds the vector's length as well as its
// elements, so that the product of any two fits in 32 bits.
float SmallestStep(Sizes sizes);

// Writes one layer's keys and values. A tile's first position must be written before its others.
class TileWriter {
 public:
  TileWriter() = default;
  // `key_gains` are those of the key norm, or none.
  TileWriter(Element element, Index head_dim, std::vector<float> frequencies, const std::vector<float>& key_gains);

  void Write(const Kernels& kernels, const Tile& tile, Index slot, const float* key, const float* value) const;

 private:
  void ChooseKeyGrid(const Tile& tile, const float* first_key) const;
  void WriteInt16(const Kernels& kernels, const Tile& tile, Index slot, const float* key, const float* value) const;
  void WriteInt8(const Kernels& kernels, const Tile& tile, Index slot, const float* key, const float* value) const;

  Element element_ = Element::kHalf;
  Index head_dim_ = 0;
  std::vector<float> frequencies_, pair_gains_;
};

}  // namespace qwen
