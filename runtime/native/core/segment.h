// Attention of a few queries over one segment of a sequence's cache.
//
// Segments lie at fixed positions, and a query's results for them are always merged in order. So its output has the
// same bits however the work is batched, chunked or divided between threads.
#pragma once

#include "core/cache.h"

namespace qwen {

constexpr Index kSegmentTokens = 8 * kPageTokens;
constexpr Index kSegmentQueries = 8;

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

struct Range {
  Index begin, end;
  [[nodiscard]] bool empty() const { return begin >= end; }
};

// The positions that each query sees never go back from one query to the next.
struct Queries {
  const float* vectors;  // [count][head_dim], normed, turned and scaled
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

// For up to kSegmentQueries queries.
void AttendSegment(const Kernels& kernels, const HeadCache& cache, const Queries& queries, Index segment,
                   const Partials& out);

void Merge(const Kernels& kernels, const Partials& next, Index queries, Index head_dim, const Partials& total);

}  // namespace qwen
