// The quantized product for many rows. A slab of the panel's columns is spread to one byte a code, once, and stays in
// the first cache while every tile of rows passes over it. The sums and their order are those of panel_product.h.
#pragma once

#include "kernels/panel_product.h"

namespace qwen {

constexpr Index kSpreadColumns = 512, kSlabBlocks = kSpreadColumns / (2 * kWidestLanes);
constexpr Index kMostSpreadRows = 128;

struct alignas(kCacheLine) Slab {
  int32_t fours[kSpreadColumns / kWordBytes][kPanelRows];  // of neighbouring codes
  int32_t zeros[kSlabBlocks][kPanelRows];
  float scales[kSlabBlocks][kPanelRows];
  Index blocks;
};

template <int Width>
static void Spread(const Panel& panel, Index first_block, Slab& slab) {
  constexpr int kParts = Width == 4 ? 2 : 8 / (Width - 4), kGroupBytes = kParts * Width / 8 * kWordRowBytes;
  const uint8_t* data = panel.blocks + first_block * BlockBytes(panel);
  auto* fours = slab.fours;
  for (Index block = 0; block < slab.blocks; ++block, data += kPanelScaleBytes) {
    for (Index done = 0; done < panel.block; done += kParts * kWordBytes, data += kGroupBytes, fours += kParts) {
      QWEN_UNROLL for (Index lane = 0; lane < kPanelRows; lane += kLanes) {
        QWEN_UNROLL for (int part = 0; part < kParts; ++part) {
          Store(Floats(FourCodes<Width>(data + lane * kWordBytes, part)), reinterpret_cast<float*>(fours[part] + lane));
        }
      }
    }
    for (Index lane = 0; lane < kPanelRows; lane += kLanes) {
      Store(Floats(ZerosAt<Width>(panel, first_block + block, lane)),
            reinterpret_cast<float*>(slab.zeros[block] + lane));
      Store(ScalesAt(data, lane), slab.scales[block] + lane);
    }
  }
}

// A tile of rows, from their first column in the slab.
struct RowTile {
  const int8_t* codes;
  const BlockSummary* summaries;
  float (*totals)[kPanelRows];
};

template <int Width, bool Centred>
static inline void AddSlab(const Panel& panel, const Slab& slab, RowTile tile, Index lane) {
  constexpr int kRows = kTileRows, kVectors = TileVectors(kRows, kPanelRows / kLanes);
  constexpr int kRun = kWordsPerRun == 0 ? 2 : 2 * kWordsPerRun >> (Width - 4);  // fours
  const Index stride = panel.columns, summary_stride = panel.columns / panel.block, size = panel.block;
  const auto* fours = slab.fours;
  for (Index block = 0; block < slab.blocks; ++block, ++tile.summaries) {
    Ints sums[kRows][kVectors];
    QWEN_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints negated = Splat(tile.summaries[r * summary_stride].negated_sum);
      QWEN_UNROLL for (Index v = 0; v < kVectors; ++v) {
        sums[r][v] = negated * (Centred ? Splat(1 << (Width - 1)) : Load<Ints>(slab.zeros[block] + lane + v * kLanes));
      }
    }
    for (const int8_t* end = tile.codes + size; tile.codes < end;) {
      Ints run[kRows][kVectors] = {};
      auto& target = kWordsPerRun == 0 ? sums : run;
      QWEN_UNROLL for (int step = 0; step < kRun; ++step, ++fours, tile.codes += kWordBytes) {
        QWEN_UNROLL for (int r = 0; r < kRows; ++r) {
          const Ints four = Splat(Load<int32_t>(tile.codes + r * stride));
          QWEN_UNROLL for (Index v = 0; v < kVectors; ++v) {
            target[r][v] = DotNibbles(target[r][v], Load<Ints>(*fours + lane + v * kLanes), four);
          }
        }
      }
      QWEN_UNROLL for (int r = 0; r < kRows; ++r) {
        QWEN_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = EndRun(sums[r][v], run[r][v]);
      }
    }
    QWEN_UNROLL for (int r = 0; r < kRows; ++r) {
      QWEN_UNROLL for (Index v = 0; v < kVectors; ++v) {
        float* total = tile.totals[r] + lane + v * kLanes;
        const Floats scale =
            Load<Floats>(slab.scales[block] + lane + v * kLanes) * tile.summaries[r * summary_stride].scale;
        Store(Fma(ToFloats(sums[r][v]), scale, Load<Floats>(total)), total);
      }
    }
  }
}

// For whole tiles of rows, up to kMostSpreadRows, of one term.
template <int Width, bool Centred>
static void MultiplySpread(const Panel& panel, const Activations& activations, Index rows, float* out,
                           Index out_stride) {
  constexpr Index kTileLanes = Index{TileVectors(kTileRows, kPanelRows / kLanes)} * kLanes;
  const Index blocks = panel.columns / panel.block, slab_blocks = kSpreadColumns / panel.block;
  alignas(kCacheLine) float totals[kMostSpreadRows][kPanelRows];
  __builtin_memset(totals, 0, rows * sizeof totals[0]);
  Slab slab;
  for (Index first = 0; first < blocks; first += slab_blocks) {
    slab.blocks = blocks - first < slab_blocks ? blocks - first : slab_blocks;
    Spread<Width>(panel, first, slab);
    // The next slab follows in memory, also past the panel's end. Each tile fetches its share.
    const uint8_t* next = panel.blocks + (first + slab.blocks) * BlockBytes(panel);
    const Index share = slab_blocks * BlockBytes(panel) * kTileRows / rows + kCacheLine;
    for (Index row = 0; row < rows; row += kTileRows, next += share) {
      for (Index at = 0; at < share; at += kCacheLine) __builtin_prefetch(next + at, 0, kToSecondCache);
      const bool is_last = first + slab.blocks == blocks;
      for (Index r = row; is_last && r < row + kTileRows; ++r) {
        __builtin_prefetch(out + r * out_stride, 1);
        __builtin_prefetch(out + r * out_stride + kPanelRows / 2, 1);
      }
      const RowTile tile{.codes = activations.codes + row * panel.columns + first * panel.block,
                         .summaries = activations.summaries + row * blocks + first,
                         .totals = totals + row};
      for (Index lane = 0; lane < kPanelRows; lane += kTileLanes) AddSlab<Width, Centred>(panel, slab, tile, lane);
      for (Index r = row; is_last && r < row + kTileRows; ++r) {
        for (Index lane = 0; lane < kPanelRows; lane += kLanes) {
          Store(Finished(panel, Load<Floats>(totals[r] + lane), lane), out + r * out_stride + lane);
        }
      }
    }
  }
}

template <int Width>
static void MultiplyMany(const Panel& panel, Activations activations, Index rows, float* out, Index out_stride) {
  constexpr Index kLeastRows = kWordsPerRun == 0 ? 64 : Width == 4 ? 32 : 16;  // that repay the spreading
  const bool fits =
      activations.terms == 1 && panel.block >= kSpreadColumns / kSlabBlocks && panel.block <= kSpreadColumns;
  while (fits && rows >= kLeastRows) {
    const Index count = rows < kMostSpreadRows ? rows / kTileRows * kTileRows : kMostSpreadRows;
    (panel.zeros == nullptr ? MultiplySpread<Width, true> : MultiplySpread<Width, false>)(panel, activations, count,
                                                                                          out, out_stride);
    activations.codes += count * panel.columns;
    activations.summaries += count * (panel.columns / panel.block);
    rows -= count;
    out += count * out_stride;
  }
  MultiplyPacked(panel, activations, rows, out, out_stride);
}

static void Multiply(const Panel& panel, const Activations& activations, Index rows, float* out, Index out_stride) {
  if constexpr (kLanes == 8) {  // with AVX-512, a tile has rows enough to hide the unpacking
    if (panel.bits == 4) return MultiplyMany<4>(panel, activations, rows, out, out_stride);
    if (panel.bits == 5) return MultiplyMany<5>(panel, activations, rows, out, out_stride);
    if (panel.bits == 6) return MultiplyMany<6>(panel, activations, rows, out, out_stride);
  }
  MultiplyPacked(panel, activations, rows, out, out_stride);
}

}  // namespace qwen
