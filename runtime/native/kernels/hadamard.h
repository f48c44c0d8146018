// The Hadamard transform, which spreads a block's outliers. Each round turns the pairs that are one gap apart into
// their sum and difference. The gap doubles from 1, so every instruction set gives the same bits.
#pragma once

#include "kernels/vector.h"

namespace qwen {

// The rounds from `Gap` on whose pairs lie within one vector. It first lists the lanes, to write each shuffle with.
template <int Gap, int... Lane>
static inline Floats TurnLanes(Floats x) {
  if constexpr (sizeof...(Lane) < kLanes) {
    return TurnLanes<Gap, Lane..., sizeof...(Lane)>(x);
  } else if constexpr (Gap < kLanes) {
    return TurnLanes<2 * Gap>(Fma(x, Floats{((Lane & Gap) != 0 ? -1.0F : 1.0F)...}, Floats{x[Lane ^ Gap]...}));
  } else {
    return x;
  }
}

static void Hadamard(const float* x, Index columns, Index block, float* out) {
  const float scale = 1 / __builtin_sqrtf(static_cast<float>(block));
  for (Index i = 0; i < columns; i += kLanes) Store(TurnLanes<1>(Load<Floats>(x + i) * scale), out + i);
  for (Index gap = kLanes; gap < block; gap *= 2) {
    for (Index pair = 0; pair < columns / 2; pair += kLanes) {
      float* at = out + pair + (pair & -gap);
      const auto first = Load<Floats>(at), second = Load<Floats>(at + gap);
      Store(first + second, at);
      Store(first - second, at + gap);
    }
  }
}

}  // namespace qwen
