// Float rows times a tile of floats, for attention over the fp32 cache.
#pragma once

#include "kernels/patches.h"

namespace qwen {

template <int Rows, int Vectors>
static inline void MultiplyPatch(const TileProduct& p, Patch<Rows, Vectors> patch) {
  const float *a = p.a + patch.row * p.a_stride, *b = p.b + patch.column, *next = p.next_b + patch.column;
  float* c = p.c + patch.row * p.c_stride + patch.column;
  Floats sums[Rows][Vectors];
  QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
    QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) {
      sums[r][v] = p.add ? Load<Floats>(c + r * p.c_stride + v * kLanes) : Floats{};
    }
  }
  for (Index k = 0; k < p.depth; ++k, b += p.width, next += p.width) {
    QWEN_UNROLL for (Index i = 0; i < Index{Vectors} * kLanes; i += kCacheLine / sizeof(float))
        __builtin_prefetch(next + i, 0, kToSecondCache);
    Floats columns[Vectors];
    QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) columns[v] = Load<Floats>(b + v * kLanes);
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats factor = Splat(a[r * p.a_stride + k]);
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Fma(factor, columns[v], sums[r][v]);
    }
  }
  QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
    QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) Store(sums[r][v], c + r * p.c_stride + v * kLanes);
  }
}

static void MultiplyTile(const TileProduct& product) {
  ForEachPatch<kAccumulators>(product.rows, product.width, [&](auto patch) { MultiplyPatch(product, patch); });
}

}  // namespace qwen
