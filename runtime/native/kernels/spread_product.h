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
  const uint8_t* group = panel.words + first_block * panel.block / GroupColumns(Width) * kWordRowBytes;
  const Index plane_bytes = panel.plane_bytes;
  auto* fours = slab.fours;
  for (Index block = 0; block < slab.blocks; ++block) {
    for (Index done = 0; done < panel.block; done += GroupColumns(Width), group += kWordRowBytes) {
      QWEN_UNROLL for (int part = 0; part < kGroupFours<Width>; ++part, ++fours) {
        QWEN_UNROLL for (Index lane = 0; lane < kPanelRows; lane += kLanes) {
          Store(Floats(FourCodes<Width>(group + lane * kWordBytes, plane_bytes, part)), *fours + lane);
        }
      }
    }
    FetchNextScales(panel, panel.columns / panel.block, first_block + block);
    for (Index lane = 0; lane < kPanelRows; lane += kLanes) {
      Store(Floats(ZerosAt<Width>(panel, first_block + block, lane)), slab.zeros[block] + lane);
      Store(ScalesAt(panel, first_block + block, lane), slab.scales[block] + lane);
    }
  }
}

// A tile of rows, from their first column in the slab.
struct RowTile {
  const int8_t* codes;
  const BlockSummary* summaries;
  Index code_stride, summary_stride;
  float (*totals)[kPanelRows];
};

// Apart from its caller, so that it has all the registers.
template <int Width, bool OneRun>
__attribute__((noinline)) static void AddSlab(const Slab& slab, Index block_size, const RowTile& tile) {
  constexpr int kRows = kTileRows, kVectors = TileVectors(kRows, kPanelRows / kLanes);
  const Index stride = tile.code_stride, summary_stride = tile.summary_stride;
  for (Index block = 0; block < slab.blocks; ++block) {
    const BlockSummary* summaries = tile.summaries + block;
    _Pragma("GCC unroll 1") for (Index lane = 0; lane < kPanelRows; lane += Index{kVectors} * kLanes) {
      BlockSums<Width, OneRun, kRows, kVectors> sums(
          summaries, summary_stride, [&](Index v) { return Load<Ints>(slab.zeros[block] + lane + v * kLanes); });
      const int32_t* fours = slab.fours[block * block_size / kWordBytes] + lane;
      for (const int8_t *codes = tile.codes + block * block_size, *end = codes + block_size; codes < end;
           codes += GroupColumns(Width), fours += kGroupFours<Width> * kPanelRows) {
        sums.AddGroup(codes, stride,
                      [&](int four, Index v) { return Load<Ints>(fours + four * kPanelRows + v * kLanes); });
      }
      QWEN_UNROLL for (int r = 0; r < kRows; ++r) {
        QWEN_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Index at = lane + Index{v} * kLanes;
          const Floats scale = Load<Floats>(slab.scales[block] + at) * summaries[r * summary_stride].scale;
          Store(Fma(sums.At(r, v), scale, Load<Floats>(tile.totals[r] + at)), tile.totals[r] + at);
        }
      }
    }
  }
}

// For whole tiles of rows, up to kMostSpreadRows, of one term.
template <int Width>
static void MultiplySpread(const Panel& panel, const Activations& activations, Index rows, float* out,
                           Index out_stride) {
  auto* add_slab = AddSlab<Width, false>;
  if (IsOneRun(panel, activations)) add_slab = AddSlab<Width, kHasRuns>;
  const Index blocks = panel.columns / panel.block, slab_blocks = kSpreadColumns / panel.block;
  alignas(kCacheLine) float totals[kMostSpreadRows][kPanelRows];
  __builtin_memset(totals, 0, rows * sizeof totals[0]);
  Slab slab;
  for (Index first = 0; first < blocks; first += slab_blocks) {
    slab.blocks = blocks - first < slab_blocks ? blocks - first : slab_blocks;
    Spread<Width>(panel, first, slab);
    // The next slab follows in memory, also past the panel's end. Each tile fetches its share.
    const uint8_t* next = panel.words + (first + slab.blocks) * panel.block / GroupColumns(Width) * kWordRowBytes;
    const Index share = kSpreadColumns / GroupColumns(Width) * kWordRowBytes * kTileRows / rows + 1;
    for (Index row = 0; row < rows; row += kTileRows, next += share) {
      for (Index plane = 0; plane < GroupWords(Width); ++plane) {
        for (Index at = 0; at < share; at += kCacheLine)
          __builtin_prefetch(next + plane * panel.plane_bytes + at, 0, kToSecondCache);
      }
      const bool is_last = first + slab.blocks == blocks;
      for (Index r = row; is_last && r < row + kTileRows; ++r) {
        __builtin_prefetch(out + r * out_stride, 1);
        __builtin_prefetch(out + r * out_stride + kPanelRows / 2, 1);
      }
      const RowTile tile{.codes = activations.codes + row * panel.columns + first * panel.block,
                         .summaries = activations.summaries + row * blocks + first,
                         .code_stride = panel.columns,
                         .summary_stride = blocks,
                         .totals = totals + row};
      add_slab(slab, panel.block, tile);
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
    MultiplySpread<Width>(panel, activations, count, out, out_stride);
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
