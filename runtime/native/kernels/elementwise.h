// Loops with no sum in them. The compiler vectorizes these for each instruction set, and all give the same bits.
#pragma once

#include "kernels/kernels.h"

namespace qwen {

static void Blend(const float* x, float x_weight, const float* y, float y_weight, Index count, float* out) {
  for (Index i = 0; i < count; ++i) out[i] = x[i] * x_weight + y[i] * y_weight;
}

static void Scale(const float* x, const float* gains, float factor, float offset, Index count, float* out) {
  for (Index i = 0; i < count; ++i) out[i] = x[i] * factor * gains[i] + offset;
}

// RoPE: turns each pair (i, i + half) by its angle.
static void Rotate(const float* cos, const float* sin, Index half, float* head) {
  for (Index i = 0; i < half; ++i) {
    const float first = head[i], second = head[i + half];
    head[i] = first * cos[i] - second * sin[i];
    head[i + half] = second * cos[i] + first * sin[i];
  }
}

}  // namespace qwen
