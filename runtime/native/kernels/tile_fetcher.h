// Brings tiles from memory while others are multiplied, since that is what a decoding step waits for.
#pragma once

#include "kernels/vector.h"

namespace qwen {
namespace {

// Memory is fastest when each tile is fetched whole and in order, two at a time, and not long before its use. All of a
// segment's keys are used before any of its values, so the fetching runs over half a segment ahead, and into the next.
class TileFetcher {
 public:
  // Each tile has `bytes` that are fetched step by step, and then `extra_bytes` that are fetched at once.
  TileFetcher(const IntegerSegment& segment, Index bytes, Index extra_bytes)
      : bytes_(bytes), extra_bytes_(extra_bytes) {
    const Tiles &own = segment.tiles, &next = segment.next;
    for (Index page = kPagesAhead; page < own.count; ++page) tiles_[count_++] = own.starts[page];
    for (Index page = 0; page < next.count; ++page) tiles_[count_++] = next.starts[page];
    tiles_[count_] = tiles_[count_ - 1];
  }

  void Restart() { first_ = offset_ = 0; }

  struct Places {
    const uint8_t *one, *other;
  };

  // Where to fetch this many bytes from each of two tiles.
  Places Take(Index bytes) {
    const Places places{tiles_[first_] + offset_, tiles_[first_ + 1] + offset_};
    if ((offset_ += bytes) >= bytes_) {
      Fetch(tiles_[first_] + bytes_, extra_bytes_);
      Fetch(tiles_[first_ + 1] + bytes_, extra_bytes_);
      first_ += first_ + 2 < count_ ? 2 : 0;
      offset_ = 0;
    }
    return places;
  }

  __attribute__((always_inline)) static void Fetch(const uint8_t* start, Index bytes) {
    for (Index i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(start + i);
  }

 private:
  static constexpr Index kPagesAhead = 6;

  const Index bytes_, extra_bytes_;
  const uint8_t* tiles_[2 * kSegmentPages + 1];
  Index count_ = 0, first_ = 0, offset_ = 0;
};

}  // namespace
}  // namespace qwen
