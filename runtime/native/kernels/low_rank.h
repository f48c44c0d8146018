// The two halves of an adapter's product: floats times factors.
#pragma once

#include "kernels/vector.h"

namespace qwen {

// Far enough ahead for a stream that shares the memory with a matrix's.
constexpr Index kFactorsAhead = 1024;

static inline Floats LoadFactors(const uint16_t* p) { return LoadBfloat16(p); }
static inline Floats LoadFactors(const float* p) { return Load<Floats>(p); }

template <typename Factor>
static void ProjectWith(const Factor* factors, const float* x, Index columns, float* out) {
  Floats sums[kRanksAtOnce] = {};
  for (Index i = 0; i < columns; i += kLanes) {
    const auto inputs = Load<Floats>(x + i);
    QWEN_UNROLL for (Index rank = 0; rank < kRanksAtOnce; ++rank) {
      const Factor* own = factors + rank * columns + i;
      __builtin_prefetch(own + kRanksAtOnce * columns, 0, kToSecondCache);
      sums[rank] = Fma(LoadFactors(own), inputs, sums[rank]);
    }
  }
  QWEN_UNROLL for (Index rank = 0; rank < kRanksAtOnce; ++rank) out[rank] = SumOf(sums[rank]);
}

static void Project(Factors factors, const float* x, Index columns, float* out) {
  if (factors.are_floats) return ProjectWith(static_cast<const float*>(factors.values), x, columns, out);
  ProjectWith(static_cast<const uint16_t*>(factors.values), x, columns, out);
}

template <typename Factor, Index Rows>
static inline void ExpandRows(const Expansion& e, Index first) {
  for (Index column = 0; column < kGatedRows; column += kLanes) {
    float* out = e.out + first * e.out_stride + column;
    Floats sums[Rows];
    QWEN_UNROLL for (Index r = 0; r < Rows; ++r) sums[r] = Load<Floats>(out + r * e.out_stride);
    for (Index k = 0; k < e.depth; ++k) {
      const Factor* own = static_cast<const Factor*>(e.factors.values) + k * kGatedRows + column;
      __builtin_prefetch(own + kFactorsAhead, 0, kToSecondCache);
      const Floats factors = LoadFactors(own);
      QWEN_UNROLL for (Index r = 0; r < Rows; ++r) {
        sums[r] = Fma(Splat(e.projections[(first + r) * e.stride + k]), factors, sums[r]);
      }
    }
    QWEN_UNROLL for (Index r = 0; r < Rows; ++r) Store(sums[r], out + r * e.out_stride);
  }
}

template <typename Factor>
static void ExpandWith(const Expansion& expansion) {
  constexpr Index kRows = 8;
  Index row = 0;
  for (; row + kRows <= expansion.rows; row += kRows) ExpandRows<Factor, kRows>(expansion, row);
  for (; row < expansion.rows; ++row) ExpandRows<Factor, 1>(expansion, row);
}

static void Expand(const Expansion& expansion) {
  expansion.factors.are_floats ? ExpandWith<float>(expansion) : ExpandWith<uint16_t>(expansion);
}

}  // namespace qwen
