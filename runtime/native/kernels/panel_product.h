// Quantized weights times quantized activations, a panel at a time.
#pragma once

#include "kernels/block_sums.h"
#include "kernels/processor.h"

namespace qwen {

constexpr Index kPlaneBytesAhead = 768;  // in all planes, more than memory delivers while one request is on its way

// The part-th four codes of a group, in each lane.
template <int Width>
static inline Ints FourCodes(const uint8_t* group, Index plane_bytes, int part) {
  const auto word = [&](int number) { return Load<Bits>(group + number * plane_bytes); };
  if constexpr (Width == 8) return Ints(word(part) ^ (kByteOffset * kEachByte));
  if constexpr (Width == 4) return Ints((word(part / 2) >> (part % 2 * 4)) & kLowNibbles);
  constexpr int kExtra = Width - 4;
  const Bits low = word(1 + part / 2) >> (part % 2 * 4);
  const Bits high = part * kExtra <= 4 ? word(0) << (4 - part * kExtra) : word(0) >> (part * kExtra - 4);
  return Ints((low & kLowNibbles) | (high & (kEachByte * ((1 << kExtra) - 1) << 4)));
}

template <int Width>
static inline Ints ZerosAt(const Panel& panel, Index block, Index lane) {
  const Ints zeros = panel.zeros != nullptr ? Widen(panel.zeros + block * kPanelRows + lane) : Splat(1 << (Width - 1));
  return zeros - (Width == 8 ? kByteOffset : 0);
}

static inline Floats ScalesAt(const Panel& panel, Index block, Index lane) {
  return ToFloats(Widen(panel.scales + block * kPanelRows + lane));
}

static inline Floats Finished(const Panel& panel, Floats totals, Index lane) {
  return totals * Load<Floats>(panel.row_scales + lane) +
         (panel.bias != nullptr ? Load<Floats>(panel.bias + lane) : Floats{});
}

// The scales and zeros of the next panel.
static inline void FetchNextScales(const Panel& panel, Index blocks, Index block) {
  __builtin_prefetch(panel.scales + (blocks + block) * kPanelRows);
  if (panel.zeros != nullptr) __builtin_prefetch(panel.zeros + (blocks + block) * kPanelRows);
  if (block == 0) {
    __builtin_prefetch(panel.row_scales + kPanelRows);
    __builtin_prefetch(panel.row_scales + kPanelRows + kPanelRows / 2);
  }
}

// Runs ahead of the words that are being read. When a panel takes several passes, each fetches its share of the next
// panel, so that memory is busy during all of them.
class Fetcher {
 public:
  Fetcher(const Panel& panel, Index passes)
      : at_(panel.words + (passes == 1 ? kPlaneBytesAhead : panel.columns / GroupColumns(panel.bits) * kWordRowBytes)),
        step_((kWordRowBytes + passes - 1) / passes),
        is_fleeting_(passes == 1 && FavoursFleetingReads()) {}

  template <int Width, int Rows, int Vectors>
  void PassGroup(Index plane_bytes) {
    constexpr Index kPlanes = GroupWords(Width);
    QWEN_UNROLL for (Index plane = 0; plane < kPlanes; ++plane) {
      Fetch<Rows>(at_ + plane * plane_bytes);
      if (Index{Vectors} * kLanes == kPanelRows) Fetch<Rows>(at_ + plane * plane_bytes + kCacheLine);
    }
    at_ += step_;
  }

 private:
  template <int Rows>
  void Fetch(const uint8_t* line) const {
    if (Rows == 1 && is_fleeting_) return __builtin_prefetch(line, 0, kPastTheCaches);
    __builtin_prefetch(line, 0, kToSecondCache);
  }

  const uint8_t* at_;
  Index step_;
  bool is_fleeting_;
};

// `Rows` rows of activations by `Vectors` vectors of the panel's lanes, from `lane` on. Width is the weights' bits.
template <int Width, bool OneRun, int Rows, int Vectors>
static Fetcher MultiplyLanes(const Panel& panel, const Activations& activations, Fetcher fetcher, Index lane,
                             float* out, Index out_stride) {
  const Index blocks = panel.columns / panel.block, plane_bytes = panel.plane_bytes;
  const Index row_stride = activations.terms * panel.columns, summary_stride = activations.terms * blocks;
  const int8_t* codes = activations.codes;
  const BlockSummary* summaries = activations.summaries;
  Floats totals[Rows][Vectors] = {};
  for (Index term = 0; term < activations.terms; ++term) {
    const uint8_t* group = panel.words + lane * kWordBytes;
    for (Index block = 0; block < blocks; ++block, ++summaries) {
      FetchNextScales(panel, blocks, block);
      BlockSums<Width, OneRun, Rows, Vectors> sums(
          summaries, summary_stride, [&](Index v) { return ZerosAt<Width>(panel, block, lane + v * kLanes); });
      for (const int8_t* end = codes + panel.block; codes < end; codes += GroupColumns(Width), group += kWordRowBytes) {
        fetcher.PassGroup<Width, Rows, Vectors>(plane_bytes);
        sums.AddGroup(codes, row_stride, [&](int four, Index v) QWEN_INLINE {
          return FourCodes<Width>(group + v * sizeof(Bits), plane_bytes, four);
        });
      }
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats scales = ScalesAt(panel, block, lane + Index{v} * kLanes);
        QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
          totals[r][v] = Fma(sums.At(r, v), scales * summaries[r * summary_stride].scale, totals[r][v]);
        }
      }
    }
  }
  QWEN_UNROLL for (int v = 0; v < Vectors; ++v, lane += kLanes) {
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) Store(Finished(panel, totals[r][v], lane), out + r * out_stride + lane);
  }
  return fetcher;
}

// Tiles of `Rows` rows, then one smaller tile for what is left.
template <int Width, bool OneRun, int Rows = kTileRows>
static void MultiplyRows(const Panel& panel, Activations activations, Fetcher fetcher, Index rows, float* out,
                         Index out_stride) {
  constexpr int kVectors = TileVectors(Rows, kPanelRows / kLanes);
  for (; rows >= Rows; rows -= Rows, out += Rows * out_stride) {
    for (Index lane = 0; lane < kPanelRows; lane += Index{kVectors} * kLanes) {
      fetcher = MultiplyLanes<Width, OneRun, Rows, kVectors>(panel, activations, fetcher, lane, out, out_stride);
    }
    activations.codes += Rows * activations.terms * panel.columns;
    activations.summaries += Rows * activations.terms * (panel.columns / panel.block);
  }
  if constexpr (Rows > 1) {
    if (rows > 0) MultiplyRows<Width, OneRun, Rows - 1>(panel, activations, fetcher, rows, out, out_stride);
  }
}

static void MultiplyPacked(const Panel& panel, const Activations& activations, Index rows, float* out,
                           Index out_stride) {
  const auto passes_for = [](Index tile) {
    return tile == 0 ? 0 : kPanelRows / kLanes / TileVectors(static_cast<int>(tile), kPanelRows / kLanes);
  };
  const Index passes = (rows / kTileRows * passes_for(kTileRows) + passes_for(rows % kTileRows)) * activations.terms;
  if (passes == 0) return;
  auto* multiply = MultiplyRows<8, false>;
  if (panel.bits == 4) multiply = MultiplyRows<4, false>;
  if (panel.bits == 4 && IsOneRun(panel, activations)) multiply = MultiplyRows<4, kHasRuns>;
  if (panel.bits == 5) multiply = MultiplyRows<5, false>;
  if (panel.bits == 6) multiply = MultiplyRows<6, false>;
  multiply(panel, activations, Fetcher(panel, passes), rows, out, out_stride);
}

}  // namespace qwen
