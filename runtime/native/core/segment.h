// Attention of some queries over one segment of a sequence's cache.
//
// Segments lie at fixed positions, and a query's results for them are always merged in order. So its output has the
// same bits however the work is batched, chunked or divided between threads.
#pragma once

#include <algorithm>

#include "core/cache.h"

namespace qwen {

// The first segments are shorter, so that even a short sequence divides between many threads.
constexpr Index kFirstStarts[] = {0, 64, 128, 192, 256, 384, 512};
constexpr Index kShortSegments = std::size(kFirstStarts) - 1, kShortEnd = kFirstStarts[kShortSegments];

inline Index StartOf(Index segment) {
  return segment < kShortSegments ? kFirstStarts[segment] : kShortEnd + (segment - kShortSegments) * kSegmentTokens;
}

inline Range PositionsOf(Index segment) { return {StartOf(segment), StartOf(segment + 1)}; }

inline Index SegmentAt(Index position) {
  if (position >= kShortEnd) return kShortSegments + (position - kShortEnd) / kSegmentTokens;
  return std::upper_bound(kFirstStarts, kFirstStarts + kShortSegments, position) - kFirstStarts - 1;
}

// One layer's and one KV head's tiles of one sequence.
struct HeadCache {
  uint8_t* first_tile;  // in page 0 of the pool
  Index page_bytes;
  const int32_t* pages;
  Index length;  // with the new tokens
  Index head_dim;
  Element element;

  [[nodiscard]] Tile TileAt(Index position) const {
    return {first_tile + pages[position / kPageTokens] * page_bytes, head_dim, element};
  }
};

struct Segment {
  HeadCache cache;
  Range positions;
};

// `next` is what this thread will probably read next.
void AttendSegment(const Kernels& kernels, const Segment& segment, const Queries& queries, const Segment& next,
                   const Partials& out);

void Merge(const Kernels& kernels, const Partials& next, Index queries, Index head_dim, const Partials& total);

}  // namespace qwen
