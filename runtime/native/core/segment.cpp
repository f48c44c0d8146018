#include "core/segment.h"

#include <algorithm>
#include <cmath>

namespace qwen {
namespace {

// scores is [query][kSegmentTokens], and points at the tile's first position.
void ScoreTile(const Kernels& kernels, const HeadCache& cache, const Queries& queries, const Tile& tile,
               const void* next, float* scores) {
  const Index size = cache.head_dim;
  TileProduct product{.a = queries.vectors,
                      .b = tile.keys(),
                      .c = scores,
                      .a_stride = size,
                      .c_stride = kSegmentTokens,
                      .rows = queries.count,
                      .depth = size,
                      .width = kPageTokens,
                      .element = cache.element,
                      .add = false,
                      .next_b = next};
  if (cache.element != Element::kInt8) return kernels.multiply_tile(product);

  alignas(kCacheLine) float rescaled[kSegmentQueries * kLargestHead];
  float offsets[kSegmentQueries];
  for (Index q = 0; q < queries.count; ++q) {
    offsets[q] =
        kernels.rescale_query(queries.vectors + q * size, tile.spreads(), tile.centres(), size, rescaled + q * size);
  }
  product.a = rescaled;
  kernels.multiply_tile(product);
  for (Index q = 0; q < queries.count; ++q, scores += kSegmentTokens) {
    kernels.scale(scores, tile.key_scales(), 1, offsets[q], kPageTokens, scores);
  }
}

// Turns a row of scores into weights over `covered`, with zeros outside `visible`.
Exponentials Weigh(const Kernels& kernels, Range covered, Range visible, float* scores) {
  visible = {std::max(visible.begin, covered.begin), std::min(visible.end, covered.end)};
  if (visible.empty()) {
    std::fill(scores + covered.begin, scores + covered.end, 0);
    return {0, 0};
  }
  std::fill(scores + covered.begin, scores + visible.begin, -INFINITY);
  std::fill(scores + visible.end, scores + covered.end, -INFINITY);
  return kernels.exponentiate(scores + covered.begin, covered.end - covered.begin);
}

}  // namespace

void AttendSegment(const Kernels& kernels, const HeadCache& cache, const Queries& queries, Index segment,
                   const Partials& out) {
  // From here on, positions count from the segment's start.
  const Index base = segment * kSegmentTokens;
  const Range seen{std::max<Index>(queries.visible[0].begin - base, 0),
                   std::min(queries.visible[queries.count - 1].end - base, kSegmentTokens)};
  if (seen.empty()) {
    std::fill_n(out.weights, queries.count, Exponentials{0, 0});
    return;
  }
  const Range covered{seen.begin / kPageTokens * kPageTokens, RoundUp(seen.end, kPageTokens)};
  const auto tile_at = [&](Index position) { return cache.TileAt(std::min(base + position, cache.length - 1)); };
  const bool quantized = cache.element == Element::kInt8;

  alignas(kCacheLine) float scores[kSegmentQueries * kSegmentTokens];
  for (Index at = covered.begin; at < covered.end; at += kPageTokens) {
    const Tile following = tile_at(at + kPageTokens);
    if (quantized) following.PrefetchExtras();
    const void* next = at + kPageTokens < covered.end ? following.keys() : tile_at(covered.begin).values();
    ScoreTile(kernels, cache, queries, tile_at(at), next, scores + at);
  }
  for (Index q = 0; q < queries.count; ++q) {
    const Range visible{queries.visible[q].begin - base, queries.visible[q].end - base};
    out.weights[q] = Weigh(kernels, covered, visible, scores + q * kSegmentTokens);
  }
  for (Index at = covered.begin; at < covered.end; at += kPageTokens) {
    const Tile tile = tile_at(at), following = tile_at(at + kPageTokens);
    for (Index q = 0; quantized && q < queries.count; ++q) {
      float* weights = scores + q * kSegmentTokens + at;
      kernels.scale(weights, tile.value_scales(), 1, 0, kPageTokens, weights);
    }
    // What lies past the last token is never read: it may be anything, NaN too.
    const Index depth = std::min(kPageTokens, seen.end - at);
    const void* next = at + kPageTokens < covered.end ? following.values() : following.keys();
    kernels.multiply_tile({.a = scores + at,
                           .b = tile.values(),
                           .c = out.sums,
                           .a_stride = kSegmentTokens,
                           .c_stride = cache.head_dim,
                           .rows = queries.count,
                           .depth = depth,
                           .width = cache.head_dim,
                           .element = cache.element,
                           .add = at > covered.begin,
                           .next_b = next});
  }
}

void Merge(const Kernels& kernels, const Partials& next, Index queries, Index head_dim, const Partials& total) {
  for (Index q = 0; q < queries; ++q) {
    const Exponentials added = next.weights[q];
    Exponentials& held = total.weights[q];
    float* sums = total.sums + q * head_dim;
    if (added.sum == 0) continue;
    if (held.sum == 0) {
      held = added;
      std::copy_n(next.sums + q * head_dim, head_dim, sums);
      continue;
    }
    const bool rises = added.max > held.max;
    const float lower = std::exp(-std::abs(added.max - held.max));
    const float held_weight = rises ? lower : 1, added_weight = rises ? 1 : lower;
    kernels.blend(sums, held_weight, next.sums + q * head_dim, added_weight, head_dim, sums);
    held = {rises ? added.max : held.max, held.sum * held_weight + added.sum * added_weight};
  }
}

}  // namespace qwen
