// Packs a step of weights into the indexed form. Loading a model is mostly this.
#pragma once

#include "kernels/vector.h"

namespace qwen {

using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));

// The reverse of StepReader: the low bytes and the high bytes of one vector's rows.
static inline void SplitBytes(const Bits (&columns)[kStepColumns], Bytes& lows, Bytes& highs) {
  const Bits first = columns[0] >> 16 | (columns[1] & 0xFFFF0000),
             second = columns[2] >> 16 | (columns[3] & 0xFFFF0000);
  constexpr uint32_t kLowBytes = 0x00FF00FF;
  lows = Bytes(Unzip(Ints(first & kLowBytes), Ints(second & kLowBytes)));
  highs = Bytes(Unzip(Ints(first >> 8 & kLowBytes), Ints(second >> 8 & kLowBytes)));
}

static Indexing IndexStep(const float* weights, const uint8_t* high_bytes, uint8_t* lines, Index plane_bytes) {
  constexpr Index kInLine = kPanelRows / kLanes / 2;
  const Ints table = LoadTable(high_bytes);
  Bits all = {}, missed = {};
  for (Index v = 0; v < kInLine; ++v) {
    Bits nibbles = {};
    QWEN_UNROLL for (Index plane = 0; plane < 2; ++plane) {
      Bits columns[kStepColumns];
      QWEN_UNROLL for (Index column = 0; column < kStepColumns; ++column) {
        all |= columns[column] = Load<Bits>(weights + column * kPanelRows + (plane * kInLine + v) * kLanes);
      }
      Bytes lows, highs, indices = {};
      SplitBytes(columns, lows, highs);
      QWEN_UNROLL for (uint8_t index = 1; index < kHighBytes; ++index) {
        indices = highs == high_bytes[index] ? Bytes{} + index : indices;
      }
      missed |= Bits(LookUp(table, Ints(indices))) ^ Bits(highs);
      nibbles |= Bits(indices) << (4 * plane);
      Store(Floats(lows), lines + plane * plane_bytes + v * sizeof(Bytes));
    }
    Store(Floats(nibbles), lines + 2 * plane_bytes + v * sizeof(Bytes));
  }
  return {.is_exact = MaxOf(Ints(all & 0xFFFF)) == 0, .needs_corrections = SumOf(Ints(missed != 0)) != 0};
}

}  // namespace qwen
