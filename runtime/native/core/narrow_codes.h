// Codes of 4, 5 or 6 bits that lie end to end, low bits first.
#pragma once

#include <cstring>

#include "kernels/kernels.h"

namespace qwen {

constexpr Index kEightCodes = 8;

inline uint32_t WordAt(const uint8_t* bytes) {
  uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// A block's codes as bytes, around the middle. Eight codes move apart in three steps, by halves.
template <Index Bits>
const uint8_t* Widen(const uint8_t* codes, Index block, uint8_t* out) {
  constexpr uint64_t kFours = (uint64_t{1} << 4 * Bits) - 1, kTwos = ((uint64_t{1} << 2 * Bits) - 1) * 0x100000001;
  constexpr uint64_t kOnes = ((uint64_t{1} << Bits) - 1) * 0x1000100010001;
  constexpr uint64_t kLowest = uint64_t{128 - (1 << (Bits - 1))} * 0x0101010101010101;
  for (Index first = 0; first < block; first += kEightCodes, codes += Bits) {
    uint64_t eight = WordAt(codes) | uint64_t{WordAt(codes + Bits - kWordBytes)} << 8 * (Bits - kWordBytes);
    eight = (eight & kFours) | (eight >> 4 * Bits) << 32;
    eight = (eight & kTwos) | (eight >> 2 * Bits & kTwos) << 16;
    eight = ((eight & kOnes) | (eight >> Bits & kOnes) << 8) + kLowest;
    std::memcpy(out + first, &eight, sizeof eight);
  }
  return out;
}

inline const uint8_t* WidenCodes(const uint8_t* codes, Index block, Index bits, uint8_t* out) {
  return (bits == 4 ? Widen<4> : bits == 5 ? Widen<5> : Widen<6>)(codes, block, out);
}

}  // namespace qwen
