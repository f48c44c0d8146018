// The softmax between attention's two integer products.
#pragma once

#include "kernels/vector.h"

namespace qwen {

// A few queries and one segment, whose positions count from its start.
//
//   weight * step = exp((score - largest score) * factor) * value scale
//
// Weights are written for all that is covered, and are 0 where a query does not see, whatever the inputs hold there.
struct Softmax {
  Index queries;
  Range covered;  // whole pages
  Range visible[kBlockQueries];
  float factors[kBlockQueries];
  alignas(kCacheLine) float value_scales[kSegmentTokens];
  alignas(kCacheLine) float scores[kBlockQueries][kSegmentTokens];  // overwritten

  alignas(kCacheLine) int16_t weights[kBlockQueries][kSegmentTokens];  // in pairs, like the values' positions
  float steps[kBlockQueries];
};

// e^(x * factor) for x up to 0, to a part in 10,000, which is about a weight's own rounding. NaN for NaN.
static inline Floats QuickExp(Floats x, float factor) {
  constexpr float kLowest = -40, kLog2E = 1.44269504F;  // what is lower rounds to no weight, and could be denormal
  constexpr float kBiasedRounder = kRounder + 127;
  constexpr int kFractionBits = 23;
  const Floats capped = AtLeast(x, kLowest / factor), to_twos = Splat(factor * kLog2E);
  const Floats shifted = Fma(capped, to_twos, Splat(kBiasedRounder));
  const Floats rest = Fma(capped, to_twos, kBiasedRounder - shifted);
  constexpr float kFit[] = {0.242210959F, 0.693282927F, 1};  // of 2^rest
  Floats series = Splat(0.0550089311F);
  QWEN_UNROLL for (const float coefficient : kFit) series = Fma(series, rest, Splat(coefficient));
  return series * Floats(Bits(shifted) << kFractionBits);
}

// `inside` in the lanes from position `at` on that are visible, and `outside` in the others.
template <bool Masked>
static inline Floats Where(Range visible, Index at, Floats inside, Floats outside) {
  if constexpr (!Masked) return inside;
  static constexpr uint32_t kCounting[kWidestLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Bits distances = Load<Bits>(kCounting) + static_cast<uint32_t>(at - visible.begin);
  return distances < static_cast<uint32_t>(visible.end - visible.begin) ? inside : outside;
}

template <bool Masked>
static inline float LargestScore(const Softmax& block, Index q) {
  const auto seen = [&](Index at) {
    return Where<Masked>(block.visible[q], at, Load<Floats>(block.scores[q] + at), Splat(-kInfinity));
  };
  Floats largest = Splat(-kInfinity);
  for (Index i = block.covered.begin; i < block.covered.end; i += Index{2} * kLanes) {
    largest = Larger(largest, Larger(seen(i), seen(i + kLanes)));
  }
  return MaxOf(largest);
}

// Turns scores into weights that are yet to be rounded, and chooses their step.
template <bool Masked>
static inline Exponentials Weigh(Softmax& block, Index q, float max) {
  const Range visible = block.visible[q], covered = block.covered;
  const float factor = block.factors[q];
  Floats sums = {}, totals = {}, largest = {};
  for (Index pair = covered.begin; pair < covered.end; pair += Index{2} * kLanes) {
    QWEN_UNROLL for (Index lane = 0; lane < Index{2} * kLanes; lane += kLanes) {
      const Index i = pair + lane;
      const Floats exponential = QuickExp(Load<Floats>(block.scores[q] + i) - max, factor);
      const Floats weight = Where<Masked>(visible, i, exponential * Load<Floats>(block.value_scales + i), Floats{});
      Store(weight, block.scores[q] + i);
      sums += Where<Masked>(visible, i, exponential, Floats{});
      totals += weight;
      largest = Larger(largest, weight);
    }
  }
  block.steps[q] =
      Larger(Larger(kSmallestRange, MaxOf(largest) * (1 / kLargestInt16)), SumOf(totals) * (1 / kWeightsTotal));
  return {max * factor, SumOf(sums)};
}

static inline void RoundWeights(Softmax& block, Index q) {
  const Floats inverse = Splat(1 / block.steps[q]);
  const auto rounded = [&](Index at) {
    return Bits(Fma(Load<Floats>(block.scores[q] + at), inverse, Splat(kRounder)));
  };
  for (Index page = block.covered.begin, end = block.covered.end; page < end; page += kPageTokens) {
    QWEN_UNROLL for (Index i = 0; i < kPagePairs; i += kLanes) {
      const Bits pairs = (rounded(page + i) & 0xFFFF) | rounded(page + kPagePairs + i) << 16;
      Store(Floats(pairs), block.weights[q] + page + 2 * i);
    }
  }
}

// Each pass ends in a reduction that the next waits for, so all queries take one pass before any takes the next.
template <bool Masked>
static void WeighQueries(Softmax& block, Exponentials* out) {
  for (Index q = 0; q < block.queries; ++q) out[q].max = LargestScore<Masked>(block, q);
  for (Index q = 0; q < block.queries; ++q) out[q] = Weigh<Masked>(block, q, out[q].max);
  for (Index q = 0; q < block.queries; ++q) RoundWeights(block, q);
}

static void WeighBlock(Softmax& block, Exponentials* out) {
  const bool all_seen =
      block.visible[block.queries - 1].begin == block.covered.begin && block.visible[0].end == block.covered.end;
  all_seen ? WeighQueries<false>(block, out) : WeighQueries<true>(block, out);
}

}  // namespace qwen
