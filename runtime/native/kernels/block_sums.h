// The integer sums of one block of a quantized product, for a tile of rows and lanes.
//
// Without a dot-product instruction, products are summed in runs of 16 bits, which must be widened before they can
// overflow. But 16-bit sums wrap, so only the last has to fit: where the activations are light enough for
// (code - middle) * activation to fit, as they nearly always are at 4 bits, a whole block is one run.
// All ways give the same sums.
#pragma once

#include "kernels/vector.h"

namespace qwen {
namespace {

template <int Width>
constexpr int kGroupFours = GroupColumns(Width) / kWordBytes;

inline bool IsOneRun(const Panel& panel, const Activations& activations) {
  return kHasRuns && panel.zeros == nullptr && activations.heaviest_half << (panel.bits - 1) <= INT16_MAX;
}

// Width is the weights' bits.
template <int Width, bool OneRun, int Rows, int Vectors>
class BlockSums {
 public:
  // The sum of (code - zero) * activation starts from its second part. zeros_at(vector) gives the zeros.
  template <typename ZerosAt>
  QWEN_INLINE BlockSums(const BlockSummary* summaries, Index stride, const ZerosAt& zeros_at) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(Ints))));
    QWEN_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Ints zeros = zeros_at(v);
      QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
        const BlockSummary& own = summaries[r * stride];
        sums_[r][v] =
            OneRun ? Ints(Halves(Splat(Load<int32_t>(own.negated_halves))) << (Width - 1)) : zeros * own.negated_sum;
      }
    }
  }

  // weights_at(four, vector) gives four codes in each lane.
  template <typename WeightsAt>
  QWEN_INLINE void AddGroup(const int8_t* codes, Index stride, const WeightsAt& weights_at) {
    if constexpr (OneRun || kWordsPerRun == 0 || Width == 8) {
      AddFours<kGroupFours<Width>>(0, codes, stride, weights_at, sums_);
    } else {
      constexpr int kRunFours = 2 * kWordsPerRun >> (Width - 4);
      QWEN_UNROLL for (int first = 0; first < kGroupFours<Width>; first += kRunFours) {
        Ints run[Rows][Vectors] = {};
        AddFours<kRunFours>(first, codes, stride, weights_at, run);
        QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
          QWEN_UNROLL for (int v = 0; v < Vectors; ++v) sums_[r][v] = EndRun(sums_[r][v], run[r][v]);
        }
      }
    }
  }

  [[nodiscard]] QWEN_INLINE Floats At(int row, int vector) const {
    return ToFloats(OneRun ? EndRun(Ints{}, sums_[row][vector]) : sums_[row][vector]);
  }

 private:
  template <int Count, typename WeightsAt>
  QWEN_INLINE static void AddFours(int first, const int8_t* codes, Index stride, const WeightsAt& weights_at,
                                   Ints (&sums)[Rows][Vectors]) {
    QWEN_UNROLL for (int step = 0; step < Count; ++step) {
      Ints weights[Vectors];
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = weights_at(first + step, v);
      QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints four = Splat(Load<int32_t>(codes + r * stride + (first + step) * kWordBytes));
        QWEN_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = Width == 8 ? DotBytes(sums[r][v], weights[v], four) : DotNibbles(sums[r][v], weights[v], four);
        }
      }
    }
  }

  Ints sums_[Rows][Vectors];
};

}  // namespace
}  // namespace qwen
