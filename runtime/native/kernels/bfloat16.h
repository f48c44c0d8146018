// bfloat16 is the upper half of a float.
#pragma once

#include <cstdint>
#include <cstring>

namespace qwen {

inline float FromBfloat16(uint16_t upper) {
  const uint32_t bits = uint32_t{upper} << 16;
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Rounds toward zero.
inline uint16_t ToBfloat16(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return static_cast<uint16_t>(bits >> 16);
}

}  // namespace qwen
