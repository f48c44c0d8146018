// The gated delta rule. The state is read once a token: while it is updated, the next token's key is applied to it.
#pragma once

#include "kernels/vector.h"

namespace qwen {

// One row of the strip that follows this one in memory.
template <Index Width>
static inline void FetchNextStrip(const DeltaStep& step, Index row) {
  QWEN_UNROLL for (Index at = 0; at < Width; at += kCacheLine / Index{sizeof(float)}) {
    __builtin_prefetch(step.from + (step.depth + row) * Width + at, 0, kToSecondCache);
    __builtin_prefetch(step.to + (step.depth + row) * Width + at, 0, kToSecondCache);
  }
}

template <Index Width>
static void StepDeltaOf(const DeltaStep& given) {
  constexpr Index kVectors = Width / kLanes;
  DeltaStep s = given;  // a copy, which the stores cannot change
  Floats known[kVectors] = {};
  for (Index row = 0; row < s.depth; ++row) {
    QWEN_UNROLL for (Index v = 0; v < kVectors; ++v) {
      known[v] = Fma(Splat(s.keys[row]), Load<Floats>(s.from + row * Width + v * kLanes), known[v]);
    }
  }
  for (Index token = 0; token < s.tokens; ++token, s.from = s.to) {
    const float *query = s.queries + token * s.depth, *key = s.keys + token * s.depth;
    const float* next_key = token + 1 < s.tokens ? key + s.depth : key;
    float* values = s.values + token * s.value_stride;
    const Floats kept = Splat(s.kept[token]);
    Floats writes[kVectors], read[kVectors] = {};
    QWEN_UNROLL for (Index v = 0; v < kVectors; ++v) {
      writes[v] = (Load<Floats>(values + v * kLanes) - known[v] * kept) * s.strengths[token];
      known[v] = Floats{};
    }
    for (Index row = 0; row < s.depth; ++row) {
      if (token == 0) FetchNextStrip<Width>(s, row);
      const Floats own = Splat(key[row]), asked = Splat(query[row]), coming = Splat(next_key[row]);
      QWEN_UNROLL for (Index v = 0; v < kVectors; ++v) {
        const Floats next = Fma(own, writes[v], Load<Floats>(s.from + row * Width + v * kLanes) * kept);
        Store(next, s.to + row * Width + v * kLanes);
        read[v] = Fma(asked, next, read[v]);
        known[v] = Fma(coming, next, known[v]);
      }
    }
    QWEN_UNROLL for (Index v = 0; v < kVectors; ++v) Store(read[v], values + v * kLanes);
  }
}

static void StepDelta(const DeltaStep& step) {
  (step.width == kWidestLanes ? StepDeltaOf<kWidestLanes> : StepDeltaOf<2 * kWidestLanes>)(step);
}

}  // namespace qwen
