// What the product of unquantized weights takes.
#pragma once

#include <cstdint>

#include "kernels/attention_types.h"

namespace qwen {

constexpr Index kStepColumns = 4, kSlabColumns = 128, kSlabSteps = kSlabColumns / kStepColumns;
constexpr Index kHighBytes = 16;

// How a float is kept. An indexed one is a bfloat16 in 12 bits: its low byte, and an index into a table of high bytes.
enum class FloatForm { kFloat32, kFloat16, kBfloat16, kIndexed };

// A weight whose high byte is not in the table.
struct Correction {
  int32_t step;
  uint8_t place, high_byte;  // the place counts through both lines of low bytes
};
constexpr int32_t kNoStep = -1;  // ends a panel's corrections

// 32 rows of a matrix, in steps of 4 columns. A core reads memory fastest from several places at once, so each step
// takes a line from each of several planes, and each plane goes on into the next panel.
//
//   32 or 16 bits   plane c has column c of the step: 32 values
//   indexed         planes 0 and 1 have the low bytes of rows 0-15 and 16-31, and plane 2 their indices, in its low and
//                   its high nibbles. Each 16 bytes of a line are [2 pairs of columns][4 rows][2 columns].
//
// In every form, a row's products are summed in order within a slab of columns, and the slabs' sums are added in order.
// So all forms and instruction sets give the same bits.
struct FloatPanel {
  const uint8_t* lines;  // of the first plane
  Index plane_bytes, steps;
  FloatForm form;
  const uint8_t* high_bytes;
  const Correction* corrections;  // by step
  const float* bias;              // [32], or null
};

struct Indexing {
  bool is_exact;           // every weight was a bfloat16
  bool needs_corrections;  // some high byte is not in the table, and was given index 0
};

// float[slabs][rows][kSlabColumns], so that the rows which meet one slab of weights lie together.
struct FloatRows {
  const float* values;
  Index slab_stride;
};

static constexpr Index PlaneCount(FloatForm form) { return form == FloatForm::kIndexed ? 3 : kStepColumns; }
static constexpr Index LineBytes(FloatForm form) { return form == FloatForm::kFloat32 ? 128 : 64; }
static constexpr Index IndexedPlace(Index row, Index column) {
  return row / 4 * 16 + column / 2 * 8 + row % 4 * 2 + column % 2;
}

}  // namespace qwen
