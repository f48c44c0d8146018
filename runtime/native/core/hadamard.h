// Sylvester's Hadamard matrix, scaled to be orthogonal, on each block of a row. It spreads a block's outliers.
#pragma once

#include <cmath>

#include "core/common.h"

namespace qwen {

// The block is a power of two, 16 or more. `out` may be x.
inline void Hadamard(const float* x, Index columns, Index block, float* out) {
  using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
  const float scale = 1 / std::sqrt(static_cast<float>(block));
  Four* fours = reinterpret_cast<Four*>(out);
  for (Index i = 0; i < columns / 4; ++i) {
    const Four in = reinterpret_cast<const Four*>(x)[i] * scale;
    const Four pairs = Four{in[1], in[0], in[3], in[2]} + in * Four{1, -1, 1, -1};
    fours[i] = Four{pairs[2], pairs[3], pairs[0], pairs[1]} + pairs * Four{1, 1, -1, -1};
  }
  for (Index gap = 1; gap < block / 4; gap *= 2) {
    for (Index start = 0; start < columns / 4; start += 2 * gap) {
      for (Index i = start; i < start + gap; ++i) {
        const Four first = fours[i], second = fours[i + gap];
        fours[i] = first + second;
        fours[i + gap] = first - second;
      }
    }
  }
}

}  // namespace qwen
