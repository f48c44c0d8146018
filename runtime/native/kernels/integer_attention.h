// Attention over one segment of a cache of 16-bit or 8-bit integers.
#pragma once

#include "kernels/patches.h"
#include "kernels/softmax.h"
#include "kernels/tile_fetcher.h"

namespace qwen {
namespace {

inline Sizes Measure(const float* x, Index count) {
  Ints magnitudes = {};
  Floats squares = {};
  for (Index i = 0; i < count; i += kLanes) {
    const auto values = Load<Floats>(x + i);
    magnitudes = Larger(magnitudes, Magnitudes(values));
    squares = Fma(values, values, squares);
  }
  return {AsFloat(MaxOf(magnitudes)), SumOf(squares)};
}

inline void ToInt16(const float* x, float factor, Index count, int16_t* out) {
  for (Index i = 0; i < count; i += kLanes) {
    StoreInt16(RoundedPart(Fma(Load<Floats>(x + i), Splat(factor), Splat(kRounder))), out + i);
  }
}

// Takes the queries a block at a time: scores for each tile, a softmax, and then the values of all tiles together.
template <typename Code>
class SegmentAttention {  // NOLINT(clang-analyzer-optin.performance.Padding): one, on the stack
 public:
  SegmentAttention(const IntegerSegment& segment, const Queries& queries)
      : segment_(segment),
        queries_(queries),
        size_(segment.head_dim),
        half_(kPageTokens * size_ * kCodeBytes),
        fetcher_(segment, 2 * half_, kHasGrid ? sizeof(TileScales) + 2 * size_ * sizeof(uint16_t) : 0) {}

  void Run(const Partials& out) {
    for (first_ = 0; first_ < queries_.count; first_ += kBlockQueries) {
      if (!StartBlock()) {
        for (Index q = 0; q < block_.queries; ++q) out.weights[first_ + q] = {0, 0};
        continue;
      }
      fetcher_.Restart();
      for (Index page = pages_.begin; page < pages_.end; ++page) Score(page);
      WeighBlock(block_, out.weights + first_);
      ForEachPatch<kSums>(block_.queries, size_, [&](auto patch) { MixPatch(patch, out.sums + first_ * size_); });
    }
  }

 private:
  static constexpr Index kCodeBytes = sizeof(Code);
  static constexpr bool kHasGrid = kCodeBytes == 1;
  static constexpr int kSums = kAccumulators / kPairRegisters, kShareBits = 16;

  // False if the block sees nothing of the segment.
  bool StartBlock() {
    const Index left = queries_.count - first_, count = left < kBlockQueries ? left : kBlockQueries;
    const Range all = segment_.positions;
    const auto within = [&](Index at) { return (at < all.end ? Larger(at, all.begin) : all.end) - all.begin; };
    for (Index q = 0; q < count; ++q) {
      block_.visible[q] = {within(queries_.visible[first_ + q].begin), within(queries_.visible[first_ + q].end)};
      block_.factors[q] = kHasGrid ? 1 : queries_.steps[first_ + q];
    }
    const Range seen{block_.visible[0].begin, block_.visible[count - 1].end};
    pages_ = {seen.begin / kPageTokens, (seen.end + kPageTokens - 1) / kPageTokens};
    block_.queries = count;
    block_.covered = {pages_.begin * kPageTokens, pages_.end * kPageTokens};
    row_share_ = (Index{1} << kShareBits) / count;
    return seen.begin < seen.end;
  }

  void Score(Index page) {
    if (page >= pages_with_scales_) ReadScales(page);
    if constexpr (kHasGrid) RescaleQueries(page);
    ForEachPatch<kSums, kPageTokens / kLanes>(block_.queries, kPageTokens,
                                              [&](auto patch) { ScorePatch(patch, page); });
  }

  void ReadScales(Index page) {
    float *keys = key_scales_ + page * kPageTokens, *values = block_.value_scales + page * kPageTokens;
    if constexpr (kHasGrid) {
      __builtin_memcpy(keys, Scales(page)->keys, sizeof(TileScales::keys));
      __builtin_memcpy(values, Scales(page)->values, sizeof(TileScales::values));
    } else {
      const auto scale_of = [](Ints code) {
        return code == kNanScale ? Splat(kNan) : Floats(kSmallestScale + (code << kScaleShift));
      };
      for (Index i = 0; i < kPageTokens; i += kLanes) {
        Ints codes = {};  // the key's in the lower half, and the value's in the upper
        QWEN_UNROLL for (int bit = 0; bit < kScaleBits; ++bit) {
          codes |= (LoadPairs(Keys(page) + 2 * (bit * kPageTokens + i)) & 0x10001) << bit;
        }
        Store(scale_of(codes & 0xFFFF), keys + i);
        Store(scale_of(codes >> 16), values + i);
      }
    }
    pages_with_scales_ = page + 1;
  }

  // Moves an int8 tile's grid from its keys to the queries: times the spreads, and with the centres as an offset.
  void RescaleQueries(Index page) {
    const auto *centres = reinterpret_cast<const uint16_t*>(Scales(page) + 1), *spreads = centres + size_;
    const Index size = size_;
    for (Index q = 0; q < block_.queries; ++q) {
      const float* query = queries_.vectors + (first_ + q) * size;
      alignas(kCacheLine) float spread[kLargestHead];
      Ints magnitudes = {};
      Floats offsets = {};
      for (Index i = 0; i < size; i += kLanes) {
        const Floats values = Load<Floats>(query + i), product = values * LoadBfloat16(spreads + i);
        Store(product, spread + i);
        magnitudes = Larger(magnitudes, Magnitudes(product));
        offsets = Fma(values, LoadBfloat16(centres + i), offsets);
      }
      const float largest = Larger(kSmallestRange, AsFloat(MaxOf(magnitudes)));
      ToInt16(spread, kLargestInt16 / largest, size, rescaled_ + q * size);
      rescaled_steps_[q] = largest / kLargestInt16;
      offsets_[q] = SumOf(offsets);
    }
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void ScorePatch(Patch<Rows, Vectors> patch, Index page) {
    const int16_t* queries = (kHasGrid ? rescaled_ : queries_.codes + first_ * size_) + patch.row * size_;
    PairSums sums[Rows][Vectors] = {};
    AddProducts(sums, queries, size_, Keys(page) + 2 * patch.column, kPageTokens, size_ / 2);
    QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) {
      const Index at = page * kPageTokens + patch.column + v * kLanes;
      const auto scales = Load<Floats>(key_scales_ + at);
      QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
        Floats scores = ToFloats(EndPairs(sums[r][v])) * scales;
        if constexpr (kHasGrid)
          scores = Fma(scores, Splat(rescaled_steps_[patch.row + r]), Splat(offsets_[patch.row + r]));
        Store(scores, block_.scores[patch.row + r] + at);
      }
    }
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void MixPatch(Patch<Rows, Vectors> patch, float* out) {
    const Index size = size_;
    PairSums sums[Rows][Vectors] = {};
    for (Index page = pages_.begin; page < pages_.end; ++page) {
      AddProducts(sums, block_.weights[patch.row] + page * kPageTokens, kSegmentTokens, Values(page) + 2 * patch.column,
                  size, kPagePairs);
    }
    out += patch.row * size + patch.column;
    QWEN_UNROLL for (int r = 0; r < Rows; ++r, out += size) {
      const float step = block_.steps[patch.row + r];
      QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) Store(ToFloats(EndPairs(sums[r][v])) * step, out + v * kLanes);
    }
  }

  // sums += a[Rows][pairs][2] * b[pairs][width][2]
  template <int Rows, int Vectors>
  QWEN_INLINE void AddProducts(PairSums (&sums)[Rows][Vectors], const int16_t* a, Index a_stride, const Code* b,
                               Index width, Index pairs) {
    constexpr Index kPairBytes = 2 * kCodeBytes * kLanes * Vectors;
    // The patches of a block's other rows read the same bytes, and do their share of the fetching.
    const Index pace = ((kPairBytes * Rows * row_share_ - 1) >> kShareBits) + 1;
    const auto add_pair = [&](const int16_t* pair, const uint8_t*& fetched) QWEN_INLINE {
      TileFetcher::Fetch(fetched, kPairBytes);
      Ints columns[Vectors];
      QWEN_UNROLL for (Index v = 0; v < Vectors; ++v) columns[v] = LoadPairs(b + 2 * v * kLanes);
      QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints factors = Splat(Load<int32_t>(pair + r * a_stride));
        QWEN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = DotPairs(sums[r][v], factors, columns[v]);
      }
      b += 2 * width;
      fetched += pace;
    };
    constexpr Index kStreams = TileFetcher::kStreams;
    const uint8_t* places[kStreams];
    fetcher_.Take(pairs / kStreams * pace, places);
    _Pragma("GCC unroll 1") for (const int16_t* end = a + 2 * pairs; a != end; a += 2 * kStreams) {
      QWEN_UNROLL for (Index stream = 0; stream < kStreams; ++stream) add_pair(a + 2 * stream, places[stream]);
    }
  }

  [[nodiscard]] const Code* Keys(Index page) const {
    return reinterpret_cast<const Code*>(segment_.tiles.starts[page]);
  }
  [[nodiscard]] const Code* Values(Index page) const { return Keys(page) + kPageTokens * size_; }
  [[nodiscard]] const TileScales* Scales(Index page) const {
    return reinterpret_cast<const TileScales*>(segment_.tiles.starts[page] + 2 * half_);
  }

  const IntegerSegment& segment_;
  const Queries& queries_;
  const Index size_, half_;      // of a head, and the bytes of a tile's keys
  Index first_ = 0;              // of the block's queries
  Index pages_with_scales_ = 0;  // earlier blocks have read these
  Index row_share_ = 0;          // one over the block's queries, with kShareBits of fraction
  TileFetcher fetcher_;
  Range pages_{};
  Softmax block_;
  alignas(kCacheLine) float key_scales_[kSegmentTokens];
  alignas(kCacheLine) int16_t rescaled_[kHasGrid ? kBlockQueries * kLargestHead : 1];
  float rescaled_steps_[kBlockQueries], offsets_[kBlockQueries];
};

template <typename Code>
void AttendInIntegers(const IntegerSegment& segment, const Queries& queries, const Partials& out) {
  SegmentAttention<Code>(segment, queries).Run(out);
}

}  // namespace
}  // namespace qwen
