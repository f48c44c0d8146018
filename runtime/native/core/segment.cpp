#include "core/segment.h"

#include <cmath>

namespace qwen {
namespace {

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

// For up to kBlockQueries queries.
void AttendInFloats(const Kernels& kernels, const Segment& segment, const Queries& queries, const float* next_keys,
                    const Partials& out) {
  const HeadCache& cache = segment.cache;
  const Range positions = segment.positions;
  // From here on, positions count from the segment's start.
  const Index base = positions.begin, size = cache.head_dim;
  const Range seen{std::max(queries.visible[0].begin, base) - base,
                   std::min(queries.visible[queries.count - 1].end, positions.end) - base};
  if (seen.empty()) {
    std::fill_n(out.weights, queries.count, Exponentials{0, 0});
    return;
  }
  const Range covered{seen.begin / kPageTokens * kPageTokens, RoundUp(seen.end, kPageTokens)};
  const auto keys = [&](Index at) { return cache.TileAt(base + at).keys<float>(); };
  const auto values = [&](Index at) { return cache.TileAt(base + at).values<float>(); };

  alignas(kCacheLine) float scores[kBlockQueries * kSegmentTokens];
  for (Index at = covered.begin, next = at + kPageTokens; at < covered.end; at = next, next += kPageTokens) {
    kernels.multiply_tile({.a = queries.vectors,
                           .b = keys(at),
                           .c = scores + at,
                           .a_stride = size,
                           .c_stride = kSegmentTokens,
                           .rows = queries.count,
                           .depth = size,
                           .width = kPageTokens,
                           .add = false,
                           .next_b = next < covered.end ? keys(next) : values(covered.begin)});
  }
  for (Index q = 0; q < queries.count; ++q) {
    const Range visible{queries.visible[q].begin - base, queries.visible[q].end - base};
    out.weights[q] = Weigh(kernels, covered, visible, scores + q * kSegmentTokens);
  }
  for (Index at = covered.begin, next = at + kPageTokens; at < covered.end; at = next, next += kPageTokens) {
    // What lies past the last token is never read: it may be anything, NaN too.
    kernels.multiply_tile({.a = scores + at,
                           .b = values(at),
                           .c = out.sums,
                           .a_stride = kSegmentTokens,
                           .c_stride = size,
                           .rows = queries.count,
                           .depth = std::min(kPageTokens, seen.end - at),
                           .width = size,
                           .add = at > covered.begin,
                           .next_b = next < covered.end ? values(next) : next_keys});
  }
}

Tiles TilesOf(const Segment& segment) {
  Tiles tiles{};
  for (Index at = segment.positions.begin; at < std::min(segment.positions.end, segment.cache.length);
       at += kPageTokens) {
    tiles.starts[tiles.count++] = segment.cache.TileAt(at).keys<uint8_t>();
  }
  return tiles;
}

}  // namespace

void AttendSegment(const Kernels& kernels, const Segment& segment, const Queries& queries, const Segment& next,
                   const Partials& out) {
  const Index size = segment.cache.head_dim;
  if (segment.cache.element == Element::kFloat) {
    for (Index first = 0; first < queries.count; first += kBlockQueries) {
      const Queries few{queries.vectors + first * size, nullptr, nullptr, queries.visible + first,
                        std::min(kBlockQueries, queries.count - first)};
      AttendInFloats(kernels, segment, few, next.cache.TileAt(next.positions.begin).keys<float>(),
                     out.From(first, size));
    }
    return;
  }
  const auto attend = segment.cache.element == Element::kInt8 ? kernels.attend_int8 : kernels.attend_int16;
  attend({segment.positions, size, TilesOf(segment), TilesOf(next)}, queries, out);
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
