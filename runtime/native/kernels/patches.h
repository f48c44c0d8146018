// Cuts a product's outputs into patches whose sums fit in registers.
#pragma once

#include "kernels/vector.h"

namespace qwen {

constexpr int kWidestPatch = 8;  // vectors

template <int Rows, int Vectors>
struct Patch {
  Index row, column;
};

// The widest patches that fit, then narrower ones for what is left.
template <int Rows, int Vectors, typename Work>
static inline void ForEachPatchOfRow(Index row, Index column, Index width, const Work& work) {
  constexpr Index kColumns = Index{Vectors} * kLanes;
  for (; column + kColumns <= width; column += kColumns) work(Patch<Rows, Vectors>{row, column});
  if constexpr (kColumns > kWidestLanes) ForEachPatchOfRow<Rows, Vectors / 2>(row, column, width, work);
}

// No patch has more than Sums sums, nor is more than Widest vectors wide.
template <int Sums, int Widest = kWidestPatch, int Rows = kTileRows, typename Work>
static inline void ForEachPatch(Index rows, Index width, const Work& work, Index row = 0) {
  constexpr int kVectors = TileVectors(Rows * kAccumulators / Sums, Widest);
  for (; row + Rows <= rows; row += Rows) ForEachPatchOfRow<Rows, kVectors>(row, 0, width, work);
  if constexpr (Rows > 1) {
    if (row < rows) ForEachPatch<Sums, Widest, Rows - 1>(rows, width, work, row);
  }
}

}  // namespace qwen
