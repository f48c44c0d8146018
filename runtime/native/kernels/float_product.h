// Unquantized weights times rows of floats, a panel at a time. float_panel.h draws the layout.
#pragma once

#include "kernels/processor.h"
#include "kernels/vector.h"

namespace qwen {

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kFewRows = kAccumulators / kPanelVectors < 4 ? kAccumulators / kPanelVectors : 4;
constexpr int kManyRows = kLanes == kWidestLanes ? 8 : 6, kManyVectors = TileVectors(kTileRows, kPanelVectors);
constexpr Index kRowsAtOnce = 128;
constexpr Index kBytesAhead = 2048;  // in each plane

namespace {

// Goes through a panel's steps in order. Each calls use(column, vector, weights), a vector's columns in order.
template <FloatForm Form>
class StepReader {
 public:
  explicit StepReader(const FloatPanel& panel) : lines_(panel.lines), plane_bytes_(panel.plane_bytes) {}

  template <typename Use>
  QWEN_INLINE void Read(const Use& use) {
    QWEN_UNROLL for (int column = 0; column < kStepColumns; ++column) {
      QWEN_UNROLL for (int v = 0; v < kPanelVectors; ++v) use(column, v, Widened(lines_ + column * plane_bytes_, v));
    }
    lines_ += LineBytes(Form);
  }

 private:
  static Floats Widened(const uint8_t* line, Index v) {
    if constexpr (Form == FloatForm::kFloat32) return Load<Floats>(line + v * sizeof(Floats));
    const uint16_t* halves = reinterpret_cast<const uint16_t*>(line) + v * kLanes;
    return Form == FloatForm::kFloat16 ? LoadFloat16(halves) : LoadBfloat16(halves);
  }

  const uint8_t* lines_;
  Index plane_bytes_;
};

template <>
class StepReader<FloatForm::kIndexed> {
 public:
  explicit StepReader(const FloatPanel& panel)
      : table_(LoadTable(panel.high_bytes)),
        lines_(panel.lines),
        plane_bytes_(panel.plane_bytes),
        next_(panel.corrections) {}

  template <typename Use>
  QWEN_INLINE void Read(const Use& use) {
    constexpr int kInLine = kPanelVectors / 2;
    Ints highs[kPanelVectors];
    QWEN_UNROLL for (int v = 0; v < kInLine; ++v) {
      const auto indices = Load<Bits>(lines_ + 2 * plane_bytes_ + v * sizeof(Bits));
      highs[v] = LookUp(table_, Ints(indices & kLowNibbles));
      highs[kInLine + v] = LookUp(table_, Ints(indices >> 4 & kLowNibbles));
    }
    if (__builtin_expect(next_->step == step_, 0) != 0) Correct(highs);
    QWEN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const auto lows = Load<Ints>(lines_ + v / kInLine * plane_bytes_ + v % kInLine * sizeof(Ints));
      QWEN_UNROLL for (int pair = 0; pair < 2; ++pair) {
        const auto both = Bits(pair == 0 ? ZipFirst(lows, highs[v]) : ZipSecond(lows, highs[v]));
        use(2 * pair, v, Floats(both << 16));
        use(2 * pair + 1, v, Floats(both & 0xFFFF0000));
      }
    }
    lines_ += LineBytes(FloatForm::kIndexed);
    ++step_;
  }

 private:
  // Through a copy, so that `highs` itself can stay in registers.
  QWEN_INLINE void Correct(Ints (&highs)[kPanelVectors]) {
    alignas(kCacheLine) uint8_t bytes[sizeof highs];
    QWEN_UNROLL for (int v = 0; v < kPanelVectors; ++v) Store(Floats(highs[v]), bytes + v * sizeof(Ints));
    for (; next_->step == step_; ++next_) bytes[next_->place] = next_->high_byte;
    QWEN_UNROLL for (int v = 0; v < kPanelVectors; ++v) highs[v] = Load<Ints>(bytes + v * sizeof(Ints));
  }

  Ints table_;
  const uint8_t* lines_;
  Index plane_bytes_;
  const Correction* next_;
  int32_t step_ = 0;
};

// One step's lines, in every plane.
template <FloatForm Form, int Locality>
QWEN_INLINE inline void FetchStep(const uint8_t* lines, Index plane_bytes) {
  constexpr Index kPlanes = PlaneCount(Form), kBytes = LineBytes(Form);
  QWEN_UNROLL for (Index plane = 0; plane < kPlanes; ++plane) {
    QWEN_UNROLL for (Index at = 0; at < kBytes; at += kCacheLine)
        __builtin_prefetch(lines + plane * plane_bytes + at, 0, Locality);
  }
}

inline Index SlabSteps(const FloatPanel& panel, Index first) {
  return panel.steps - first < kSlabSteps ? panel.steps - first : kSlabSteps;
}

inline void StoreRow(const FloatPanel& panel, const Floats (&totals)[kPanelVectors], float* out) {
  QWEN_UNROLL for (Index v = 0; v < kPanelVectors; ++v) {
    Store(totals[v] + (panel.bias != nullptr ? Load<Floats>(panel.bias + v * kLanes) : Floats{}), out + v * kLanes);
  }
}

// A few rows wait for memory, so they take each weight as it arrives.
template <FloatForm Form, int Locality, int Rows = kFewRows>
void MultiplyFew(const FloatPanel& panel, const FloatRows& x, Index rows, float* out, Index out_stride) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return MultiplyFew<Form, Locality, Rows - 1>(panel, x, rows, out, out_stride);
  }
  StepReader<Form> reader(panel);
  const uint8_t* ahead = panel.lines + kBytesAhead;
  Floats totals[Rows][kPanelVectors] = {};
  for (Index first = 0; first < panel.steps; first += kSlabSteps) {
    const float* inputs = x.values + first / kSlabSteps * x.slab_stride;
    Floats sums[Rows][kPanelVectors] = {};
    for (Index left = SlabSteps(panel, first); left > 0; --left, inputs += kStepColumns, ahead += LineBytes(Form)) {
      FetchStep<Form, Locality>(ahead, panel.plane_bytes);
      reader.Read([&](int column, int v, Floats weights) QWEN_INLINE {
        QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = Fma(Splat(inputs[r * kSlabColumns + column]), weights, sums[r][v]);
        }
      });
    }
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
      QWEN_UNROLL for (int v = 0; v < kPanelVectors; ++v) totals[r][v] += sums[r][v];
    }
  }
  QWEN_UNROLL for (int r = 0; r < Rows; ++r) StoreRow(panel, totals[r], out + r * out_stride);
}

// A slab of weights as floats, which stays in the first cache while many rows pass.
struct WideSlab {
  Floats weights[kSlabColumns][kPanelVectors];
  Index steps;
  // Each pass over it fetches a share of the next, so that memory is busy during all of them.
  const uint8_t* ahead;
  Index plane_bytes, ahead_step;
};

using RowTotals = Floats[kPanelVectors];

// `next_inputs` are those of the tile that follows, which are fetched on the way.
template <FloatForm Form, int Rows = kManyRows>
void AddTile(WideSlab& slab, const float* inputs, const float* next_inputs, Index rows, RowTotals* totals) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return AddTile<Form, Rows - 1>(slab, inputs, next_inputs, rows, totals);
  }
  constexpr Index kStepFloats = kManyRows * kStepColumns, kLineFloats = kCacheLine / sizeof(float);
  const uint8_t* ahead = slab.ahead;
  for (int first = 0; first < kPanelVectors; first += kManyVectors) {
    Floats sums[Rows][kManyVectors] = {};
    for (Index step = 0; step < slab.steps; ++step, ahead += slab.ahead_step) {
      FetchStep<Form, kToSecondCache>(ahead, slab.plane_bytes);
      QWEN_UNROLL for (Index at = 0; at < kStepFloats; at += kLineFloats)
          __builtin_prefetch(next_inputs + step * kStepFloats + at);
      // Unrolled, it would run out of registers.
      _Pragma("GCC unroll 1") for (Index column = step * kStepColumns; column < (step + 1) * kStepColumns; ++column) {
        QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats input = Splat(inputs[r * kSlabColumns + column]);
          QWEN_UNROLL for (int v = 0; v < kManyVectors; ++v) {
            sums[r][v] = Fma(input, slab.weights[column][first + v], sums[r][v]);
          }
        }
      }
    }
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
      QWEN_UNROLL for (int v = 0; v < kManyVectors; ++v) totals[r][first + v] += sums[r][v];
    }
  }
  slab.ahead = ahead;
}

template <FloatForm Form>
void MultiplyMany(const FloatPanel& panel, const FloatRows& x, Index rows, float* out, Index out_stride) {
  RowTotals totals[kRowsAtOnce];
  __builtin_memset(totals, 0, rows * sizeof(RowTotals));
  const Index tiles = (rows + kManyRows - 1) / kManyRows, passes = tiles * kPanelVectors / kManyVectors;
  WideSlab slab;
  slab.plane_bytes = panel.plane_bytes;
  slab.ahead_step = (LineBytes(Form) + passes - 1) / passes;
  StepReader<Form> reader(panel);
  for (Index first = 0; first < panel.steps; first += kSlabSteps) {
    slab.steps = SlabSteps(panel, first);
    slab.ahead = panel.lines + (first + slab.steps) * LineBytes(Form);
    for (Index step = 0; step < slab.steps; ++step) {
      reader.Read([&](int column, int v, Floats weights) { slab.weights[step * kStepColumns + column][v] = weights; });
    }
    const float* inputs = x.values + first / kSlabSteps * x.slab_stride;
    const float* next_slab = first + kSlabSteps < panel.steps ? inputs + x.slab_stride : x.values;
    for (Index tile = 0; tile < tiles; ++tile) {  // of even sizes, since a small one would wait on its own sums
      const Index begin = rows * tile / tiles, end = rows * (tile + 1) / tiles;
      const float* next = end < rows ? inputs + end * kSlabColumns : next_slab;
      AddTile<Form>(slab, inputs + begin * kSlabColumns, next, end - begin, totals + begin);
    }
  }
  for (Index row = 0; row < rows; ++row) StoreRow(panel, totals[row], out + row * out_stride);
}

template <FloatForm Form>
void MultiplyInForm(const FloatPanel& panel, FloatRows x, Index rows, float* out, Index out_stride) {
  if (rows == 1 && FavoursFleetingReads()) return MultiplyFew<Form, kPastTheCaches, 1>(panel, x, rows, out, out_stride);
  while (rows > kFewRows) {
    const Index count = rows < kRowsAtOnce ? rows : kRowsAtOnce;
    MultiplyMany<Form>(panel, x, count, out, out_stride);
    x.values += count * kSlabColumns;
    out += count * out_stride;
    rows -= count;
  }
  if (rows > 0) MultiplyFew<Form, kToSecondCache>(panel, x, rows, out, out_stride);
}

inline void MultiplyFloats(const FloatPanel& panel, const FloatRows& x, Index rows, float* out, Index out_stride) {
  auto* multiply = MultiplyInForm<FloatForm::kIndexed>;
  if (panel.form == FloatForm::kFloat32) multiply = MultiplyInForm<FloatForm::kFloat32>;
  if (panel.form == FloatForm::kFloat16) multiply = MultiplyInForm<FloatForm::kFloat16>;
  if (panel.form == FloatForm::kBfloat16) multiply = MultiplyInForm<FloatForm::kBfloat16>;
  multiply(panel, x, rows, out, out_stride);
}

}  // namespace
}  // namespace qwen
