// Float rows times a tile of floats, halves or bytes: both products of attention, and unquantized matrices.
#pragma once

#include "kernels/vector.h"

namespace qwen {

constexpr int kWidestTile = 8;  // vectors

static inline Floats LoadAsFloats(const float* p) { return Load<Floats>(p); }
static inline Floats LoadAsFloats(const uint16_t* p) { return LoadHalves(p); }
static inline Floats LoadAsFloats(const int8_t* p) { return ToFloats(Widen(p)); }

template <typename Stored, int Rows, int Vectors>
static void MultiplyColumns(const TileProduct& p, Index row, Index column) {
  const float* a = p.a + row * p.a_stride;
  float* c = p.c + row * p.c_stride + column;
  const Stored* b = static_cast<const Stored*>(p.b) + column;
  const Stored* next = static_cast<const Stored*>(p.next_b) + column;
  Floats sums[Rows][Vectors];
  QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
    QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) {
      sums[r][v] = p.add ? Load<Floats>(c + r * p.c_stride + v * kLanes) : Floats{};
    }
  }
  for (Index k = 0; k < p.depth; ++k, b += p.width, next += p.width) {
    QWEN_UNROLL for (Index i = 0; i < Index{Vectors} * kLanes; i += kCacheLine / sizeof(Stored))
        __builtin_prefetch(next + i, 0, kToSecondCache);
    Floats columns[Vectors];
    QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) columns[v] = LoadAsFloats(b + v * kLanes);
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats factor = Splat(a[r * p.a_stride + k]);
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Fma(factor, columns[v], sums[r][v]);
    }
  }
  QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
    QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) Store(sums[r][v], c + r * p.c_stride + v * kLanes);
  }
}

// The widest tiles that fit, then narrower ones for what is left.
template <typename Stored, int Rows, int Vectors>
static void MultiplyWidth(const TileProduct& p, Index row, Index column) {
  constexpr Index kColumns = Index{Vectors} * kLanes;
  for (; column + kColumns <= p.width; column += kColumns) MultiplyColumns<Stored, Rows, Vectors>(p, row, column);
  if constexpr (kColumns > kWidestLanes) MultiplyWidth<Stored, Rows, Vectors / 2>(p, row, column);
}

template <typename Stored, int Rows>
static void MultiplyHeight(const TileProduct& p, Index row) {
  for (; row + Rows <= p.rows; row += Rows) MultiplyWidth<Stored, Rows, TileVectors(Rows, kWidestTile)>(p, row, 0);
  if constexpr (Rows > 1) {
    if (row < p.rows) MultiplyHeight<Stored, Rows - 1>(p, row);
  }
}

static void MultiplyTile(const TileProduct& product) {
  switch (product.element) {
    case Element::kFloat:
      return MultiplyHeight<float, kTileRows>(product, 0);
    case Element::kHalf:
      return MultiplyHeight<uint16_t, kTileRows>(product, 0);
    case Element::kInt8:
      return MultiplyHeight<int8_t, kTileRows>(product, 0);
  }
}

}  // namespace qwen
