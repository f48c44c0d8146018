// Brings tiles from memory while others are multiplied, since that is what a decoding step waits for.
#pragma once

#include "kernels/vector.h"

namespace qwen {
namespace {

// Memory is fastest when each tile is fetched whole and in order, four at a time, and not long before its use. All of a
// segment's keys are used before any of its values, so the fetching runs half a segment ahead, and into the next.
class TileFetcher {
 public:
  static constexpr Index kStreams = 4;

  // Each tile has `bytes` that are fetched step by step, and then `extra_bytes` that are fetched at once.
  TileFetcher(const IntegerSegment& segment, Index bytes, Index extra_bytes)
      : bytes_(bytes), extra_bytes_(extra_bytes) {
    const Tiles &own = segment.tiles, &next = segment.next;
    for (Index page = kPagesAhead; page < own.count; ++page) tiles_[count_++] = own.starts[page];
    for (Index page = 0; page < next.count; ++page) tiles_[count_++] = next.starts[page];
    for (Index spare = 0; spare < kStreams - 1; ++spare) tiles_[count_ + spare] = tiles_[count_ - 1];
  }

  void Restart() { first_ = offset_ = 0; }

  // Where to fetch this many bytes from each of the tiles.
  void Take(Index bytes, const uint8_t* (&places)[kStreams]) {
    for (Index stream = 0; stream < kStreams; ++stream) places[stream] = tiles_[first_ + stream] + offset_;
    if ((offset_ += bytes) < bytes_) return;
    for (Index stream = 0; stream < kStreams; ++stream) Fetch(tiles_[first_ + stream] + bytes_, extra_bytes_);
    first_ += first_ + kStreams < count_ ? kStreams : 0;
    offset_ = 0;
  }

  QWEN_INLINE static void Fetch(const uint8_t* start, Index bytes) {
    for (Index i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(start + i);
  }

 private:
  static constexpr Index kPagesAhead = kSegmentPages / 2;

  const Index bytes_, extra_bytes_;
  const uint8_t* tiles_[2 * kSegmentPages];
  Index count_ = 0, first_ = 0, offset_ = 0;
};

}  // namespace
}  // namespace qwen
