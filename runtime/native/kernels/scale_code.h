// The scale of a key or a value in the 16-bit cache, as one byte. attention_types.h gives the format.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/kernels.h"

namespace qwen {

inline float FromScaleCode(int32_t code) {
  const int32_t bits = kSmallestScale + (code << kScaleShift);
  float scale = 0;
  std::memcpy(&scale, &bits, sizeof scale);
  return code == kNanScale ? NAN : scale;
}

// Rounds up.
inline int32_t ToScaleCode(float scale) {
  int32_t bits = 0;
  std::memcpy(&bits, &scale, sizeof bits);
  return std::clamp(((bits - kSmallestScale - 1) >> kScaleShift) + 1, 0, kNanScale);
}

}  // namespace qwen
