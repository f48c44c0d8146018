// Sylvester's Hadamard matrix, scaled to be orthogonal, on each block of a row. It spreads a block's outliers.
#pragma once

#include <cmath>

#include "core/common.h"

namespace qwen {

using Four = float __attribute__((vector_size(16), aligned(4), may_alias));

inline void Butterfly(Four& first, Four& second) {
  const Four sum = first + second;
  second = first - second;
  first = sum;
}

// Two rounds at once, on four vectors that are `gap` apart.
inline void Butterflies(Four* at, Index gap) {
  Four a = at[0], b = at[gap], c = at[2 * gap], d = at[3 * gap];
  Butterfly(a, b);
  Butterfly(c, d);
  Butterfly(a, c);
  Butterfly(b, d);
  at[0] = a;
  at[gap] = b;
  at[2 * gap] = c;
  at[3 * gap] = d;
}

// The block is a power of two, 16 or more. `out` may be x.
inline void Hadamard(const float* x, Index columns, Index block, float* out) {
  const float scale = 1 / std::sqrt(static_cast<float>(block));
  Four* fours = reinterpret_cast<Four*>(out);
  for (Index start = 0; start < columns / 4; start += 4) {
    for (Index i = start; i < start + 4; ++i) {
      const Four in = reinterpret_cast<const Four*>(x)[i] * scale;
      const Four pairs = Four{in[1], in[0], in[3], in[2]} + in * Four{1, -1, 1, -1};
      fours[i] = Four{pairs[2], pairs[3], pairs[0], pairs[1]} + pairs * Four{1, 1, -1, -1};
    }
    Butterflies(fours + start, 1);
  }
  Index gap = 4;
  for (; 4 * gap <= block / 4; gap *= 4) {
    for (Index start = 0; start < columns / 4; start += 4 * gap) {
      for (Index i = start; i < start + gap; ++i) Butterflies(fours + i, gap);
    }
  }
  for (Index start = 0; gap < block / 4 && start < columns / 4; start += 2 * gap) {
    for (Index i = start; i < start + gap; ++i) Butterfly(fours[i], fours[i + gap]);
  }
}

}  // namespace qwen
