// The paged cache of keys and values. The host owns the memory, as uint8[pages][page bytes].
//
//   page    for each layer, for each KV head: a tile of 32 positions
//   tile    keys [channel][32]  |  values [32][channel]
//
// Keys are transposed so that each lane of a score vector is one position. An int8 tile goes on with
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

constexpr Index kPageTokens = 32;
constexpr Index kLargestHead = 512;

class Tile {
 public:
  Tile(uint8_t* start, Index head_dim, Element element) : start_(start), head_dim_(head_dim), element_(element) {}

  static Index Bytes(Index head_dim, Element element) {
    return 2 * HalfBytes(head_dim, element) + (element == Element::kInt8 ? ExtraBytes(head_dim) : 0);
  }

  [[nodiscard]] uint8_t* keys() const { return start_; }
  [[nodiscard]] uint8_t* values() const { return start_ + HalfBytes(head_dim_, element_); }
  [[nodiscard]] float* key_scales() const {
    return reinterpret_cast<float*>(start_ + 2 * HalfBytes(head_dim_, element_));
  }
  [[nodiscard]] float* value_scales() const { return key_scales() + kPageTokens; }
  [[nodiscard]] uint16_t* centres() const { return reinterpret_cast<uint16_t*>(value_scales() + kPageTokens); }
  [[nodiscard]] uint16_t* spreads() const { return centres() + head_dim_; }

  void PrefetchExtras() const {
    for (Index i = 0; i < ExtraBytes(head_dim_); i += kCacheLine)
      __builtin_prefetch(key_scales() + i / sizeof(float), 0, kToSecondCache);
  }

 private:
  static Index HalfBytes(Index head_dim, Element element) {
    return kPageTokens * head_dim * (element == Element::kFloat ? 4 : element == Element::kHalf ? 2 : 1);
  }
  static Index ExtraBytes(Index head_dim) {
    return static_cast<Index>(2 * (kPageTokens * sizeof(float) + head_dim * sizeof(uint16_t)));
  }

  uint8_t* start_;
  Index head_dim_;
  Element element_;
};

// Writes one layer's keys and values. A tile's first position must be written before its others.
class TileWriter {
 public:
  TileWriter() = default;
  // `key_gains` are those of the key norm, or none.
  TileWriter(Element element, Index head_dim, std::vector<float> frequencies, const std::vector<float>& key_gains);

  void Write(const Kernels& kernels, const Tile& tile, Index slot, const float* key, const float* value) const;

 private:
  [[nodiscard]] std::array<Index, 2> ChannelsOf(Index pair) const;
  void ChooseKeyGrid(const Tile& tile, const float* first_key) const;
  void WriteInt8(const Kernels& kernels, const Tile& tile, Index slot, const float* key, const float* value) const;

  Element element_ = Element::kHalf;
  Index head_dim_ = 0;
  std::vector<float> frequencies_, pair_gains_;
};

}  // namespace qwen
