// IEEE halves, for code that has no instruction for them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace qwen {

constexpr uint32_t kHalfSign = 0x8000, kHalfSmallestNormal = 0x0400, kHalfInfinity = 0x7C00;
constexpr uint32_t kHalfRebias = (127 - 15) << 10;

inline float FromFloat16(uint16_t half) {
  const uint32_t magnitude = half & ~kHalfSign, bits = (magnitude + kHalfRebias) << 13;
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  if (magnitude < kHalfSmallestNormal) value = static_cast<float>(magnitude) * 0x1p-24F;
  if (magnitude >= kHalfInfinity) value = magnitude == kHalfInfinity ? INFINITY : NAN;
  return (half & kHalfSign) != 0 ? -value : value;
}

// Only for a value that is a half already. Any other comes out as some other number.
inline uint16_t ToFloat16(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  const float size = std::abs(value);
  const uint32_t magnitude = size < 0x1p-14F ? static_cast<uint32_t>(size * 0x1p24F) : (bits >> 13) - kHalfRebias;
  return static_cast<uint16_t>((bits >> 16 & kHalfSign) | (magnitude & ~kHalfSign));
}

}  // namespace qwen
