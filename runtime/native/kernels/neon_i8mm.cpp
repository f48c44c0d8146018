// The quantized product for many rows, on Arm's matrix multiply. The integer sums are exact, and the floats are those
// of panel_product.h in the same order, so a row has the same bits in either.
//
// One instruction takes eight columns of two rows and of two lanes, and adds to a square of sums:
//
//   row 0, lane 0  |  row 0, lane 1  |  row 1, lane 0  |  row 1, lane 1
#include "kernels/panel_product.h"
#include "kernels/select.h"

namespace qwen {
namespace {

constexpr Index kEight = 2 * kWordBytes, kLargestBlock = 256, kLanePairs = kPanelRows / 2;
constexpr Index kRowPairs = 2, kRows = 2 * kRowPairs, kTilePairs = kAccumulators / kRowPairs;  // of a tile
constexpr Index kLeastRows = 2 * kRows, kMostRows = 128;

// One block of a panel, unpacked once for all rows.
struct Block {
  Ints eights[kLargestBlock / kEight][kLanePairs];  // eight codes of a lane, then of the next
  Ints zeros[kPanelRows / kLanes];
  Floats scales[kPanelRows / kLanes];
};

// A tile of rows, from their first column in the block.
struct Tile {
  const int8_t* codes;
  const BlockSummary* summaries;
  Index code_stride, summary_stride;
  Floats (*totals)[kPanelRows / kLanes];
};

Ints FirstHalves(Ints x, Ints y) { return Ints(vzip1q_s64(int64x2_t(x), int64x2_t(y))); }
Ints SecondHalves(Ints x, Ints y) { return Ints(vzip2q_s64(int64x2_t(x), int64x2_t(y))); }

template <int Width>
void Unpack(const Panel& panel, Index number, Block& block) {
  const uint8_t* group = panel.words + number * panel.block / GroupColumns(Width) * kWordRowBytes;
  FetchNextScales(panel, panel.columns / panel.block, number);
  for (Index eight = 0; eight < panel.block / kEight; eight += kGroupFours<Width> / 2, group += kWordRowBytes) {
    for (Index plane = 0; plane < GroupWords(Width); ++plane) {
      for (Index at = 0; at < kWordRowBytes; at += kCacheLine)
        __builtin_prefetch(group + plane * panel.plane_bytes + 2 * kPlaneBytesAhead + at, 0, kToSecondCache);
    }
    QWEN_UNROLL for (Index lane = 0; lane < kPanelRows; lane += kLanes) {
      const uint8_t* words = group + lane * kWordBytes;
      QWEN_UNROLL for (int part = 0; part < kGroupFours<Width>; part += 2) {
        const Ints first = FourCodes<Width>(words, panel.plane_bytes, part);
        const Ints second = FourCodes<Width>(words, panel.plane_bytes, part + 1);
        block.eights[eight + part / 2][lane / 2] = vzip1q_s32(first, second);
        block.eights[eight + part / 2][lane / 2 + 1] = vzip2q_s32(first, second);
      }
    }
  }
  for (Index lane = 0; lane < kPanelRows; lane += kLanes) {
    block.zeros[lane / kLanes] = ZerosAt<Width>(panel, number, lane);
    block.scales[lane / kLanes] = ScalesAt(panel, number, lane);
  }
}

// For kTilePairs pairs of lanes, from `first_pair` on.
void AddToTile(const Block& block, Index columns, const Tile& tile, Index first_pair) {
  Ints squares[kRowPairs][kTilePairs] = {};
  for (Index eight = 0; eight < columns / kEight; ++eight) {
    int8x16_t two_rows[kRowPairs];
    QWEN_UNROLL for (Index r = 0; r < kRowPairs; ++r) {
      const int8_t* codes = tile.codes + 2 * r * tile.code_stride + eight * kEight;
      two_rows[r] = vcombine_s8(vld1_s8(codes), vld1_s8(codes + tile.code_stride));
    }
    QWEN_UNROLL for (Index pair = 0; pair < kTilePairs; ++pair) {
      const auto two_lanes = int8x16_t(block.eights[eight][first_pair + pair]);
      QWEN_UNROLL for (Index r = 0; r < kRowPairs; ++r) {
        squares[r][pair] = vmmlaq_s32(squares[r][pair], two_rows[r], two_lanes);
      }
    }
  }
  QWEN_UNROLL for (Index row = 0; row < kRows; ++row) {
    const BlockSummary summary = tile.summaries[row * tile.summary_stride];
    QWEN_UNROLL for (Index pair = 0; pair < kTilePairs; pair += 2) {
      const Index v = (first_pair + pair) / 2;
      const Ints left = squares[row / 2][pair], right = squares[row / 2][pair + 1];
      const Ints products = row % 2 == 0 ? FirstHalves(left, right) : SecondHalves(left, right);
      const Ints sums = products + block.zeros[v] * summary.negated_sum;
      tile.totals[row][v] = Fma(ToFloats(sums), block.scales[v] * summary.scale, tile.totals[row][v]);
    }
  }
}

// For whole tiles, up to kMostRows.
void MultiplyTiles(const Panel& panel, const Activations& activations, Index rows, float* out, Index out_stride) {
  auto* unpack = Unpack<8>;
  if (panel.bits == 4) unpack = Unpack<4>;
  if (panel.bits == 5) unpack = Unpack<5>;
  if (panel.bits == 6) unpack = Unpack<6>;
  const Index blocks = panel.columns / panel.block, row_blocks = activations.terms * blocks;
  Floats totals[kMostRows][kPanelRows / kLanes];
  __builtin_memset(totals, 0, rows * sizeof totals[0]);
  Block block;
  for (Index number = 0; number < row_blocks; ++number) {
    unpack(panel, number % blocks, block);
    for (Index row = 0; row < rows; row += kRows) {
      const Tile tile{.codes = activations.codes + (row * row_blocks + number) * panel.block,
                      .summaries = activations.summaries + row * row_blocks + number,
                      .code_stride = row_blocks * panel.block,
                      .summary_stride = row_blocks,
                      .totals = totals + row};
      for (Index pair = 0; pair < kLanePairs; pair += kTilePairs) AddToTile(block, panel.block, tile, pair);
    }
  }
  for (Index row = 0; row < rows; ++row, out += out_stride) {
    for (Index lane = 0; lane < kPanelRows; lane += kLanes)
      Store(Finished(panel, totals[row][lane / kLanes], lane), out + lane);
  }
}

void Multiply(const Panel& panel, const Activations& activations, Index rows, float* out, Index out_stride) {
  Activations left = activations;
  while (rows >= kLeastRows) {
    const Index count = rows < kMostRows ? rows / kRows * kRows : kMostRows;
    MultiplyTiles(panel, left, count, out, out_stride);
    left.codes += count * left.terms * panel.columns;
    left.summaries += count * left.terms * (panel.columns / panel.block);
    rows -= count;
    out += count * out_stride;
  }
  MultiplyPacked(panel, left, rows, out, out_stride);
}

}  // namespace

const Kernels& QWEN_TABLE() {
  static const Kernels table = [] {
    Kernels kernels = kNeonDot;
    kernels.name = QWEN_NAME;
    kernels.multiply = Multiply;
    return kernels;
  }();
  return table;
}

}  // namespace qwen
