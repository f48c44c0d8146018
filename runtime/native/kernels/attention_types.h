// What the attention kernels take. core/cache.h draws the tiles.
#pragma once

#include <cstdint>

namespace qwen {

using Index = int64_t;

constexpr Index kPageTokens = 32, kPagePairs = kPageTokens / 2;
constexpr Index kSegmentPages = 8, kSegmentTokens = kSegmentPages * kPageTokens;  // at most
constexpr Index kBlockQueries = 16;  // their scores for a segment fit in the first cache
constexpr Index kLargestHead = 512;

constexpr float kLargestInt16 = 32767;
// A segment's rounded weights add up to no more than this, so that their sum with the largest values fits in 32 bits.
constexpr float kLargestValue = 8191, kWeightsTotal = 262000;

// A 16-bit tile has no room for its scales. Each is one byte, whose bit i is the lowest of a key's channel 2i for the
// key's scale, and of channel 2i + 1 for the value's. The byte is cut from the float: 5 bits of exponent, 3 of
// fraction.
constexpr int kScaleBits = 8, kScaleShift = 20;
constexpr int32_t kSmallestScale = (127 - 26) << 23;  // the bits of 2^-26
constexpr int32_t kNanScale = 255;

struct Range {
  Index begin, end;
  [[nodiscard]] bool empty() const { return begin >= end; }
};

struct Exponentials {
  float max, sum;
};

// The positions that each query sees never go back from one query to the next.
struct Queries {
  const float* vectors;  // [count][head_dim], normed, turned and scaled
  const int16_t* codes;  // for the 16-bit cache, these times their steps stand in for them
  const float* steps;
  const Range* visible;
  Index count;
};

// A softmax-weighted sum that is not yet divided: sums[query][head_dim], each with weights of exp(score - max).
// A query that has seen nothing has a sum of weights of 0.
struct Partials {
  float* sums;
  Exponentials* weights;

  [[nodiscard]] Partials From(Index query, Index head_dim) const { return {sums + query * head_dim, weights + query}; }
};

// What an int8 tile has after its codes. Centres and then spreads follow, each as bfloat16[head_dim].
struct TileScales {
  float keys[kPageTokens], values[kPageTokens];
};

struct Tiles {
  const uint8_t* starts[kSegmentPages];
  Index count;  // at least one
};

// One segment of a cache of integers. What a query does not see may hold anything.
//
// Queries are multiplied in 16 bits. So are the weights, which are first multiplied by their values' scales.
// A scale that is not finite leaves a result that is not finite, in each query that sees it.
struct IntegerSegment {
  Range positions;
  Index head_dim;
  Tiles tiles;
  Tiles next;  // fetched into the cache on the way
};

}  // namespace qwen
