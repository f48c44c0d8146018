// A thin layer over the vectors of the instruction set that this file is being compiled for.
//
// Floats and Ints have kLanes lanes, and take C++'s operators. Beside loads, stores and reductions, a set gives:
//   kAccumulators, kTileRows   how many sums a tile may keep in registers, and over how many rows
//   DotBytes     adds, in each lane, four codes times four activations. Codes come less kByteOffset.
//   DotNibbles   the same for codes below 64, on a run that starts at zero and that EndRun adds to a sum
//   kWordsPerRun how many 4-bit words such a run can take without overflow; 0 if DotNibbles can add to the sum itself
//   LoadPairs    two 16-bit integers in each lane, widened from bytes if need be
//   DotPairs     adds, in each lane, two 16-bit products to a PairSums, which takes kPairRegisters registers
//   LookUp       each byte, which is below 16, from a table that LoadTable gave
//   ZipFirst, ZipSecond   within each 16 bytes, the first or second 8 of two vectors, in turns
//   Unzip        within each 16 bytes, the 8 16-bit integers of one vector and then of another, as bytes
//
// Everything here has internal linkage, and uses no template of the standard library: the linker could otherwise hand
// one set's copy of a function to a processor that lacks the set.
#pragma once

#if defined(__AVX512VNNI__)
#include "kernels/isa/avx512_vnni.h"
#elif defined(__AVX2__)
#include "kernels/isa/avx2.h"
#else
#include "kernels/isa/neon_dot.h"
#endif

// Only once its loops are unrolled can a tile's array live in registers.
#if defined(QWEN_NO_UNROLL)
#define QWEN_UNROLL
#else
#define QWEN_UNROLL _Pragma("GCC unroll 16")
#endif
#define QWEN_INLINE __attribute__((always_inline))

namespace qwen {

using Bits = uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr float kNan = __builtin_nanf(""), kInfinity = __builtin_inff();
constexpr bool kHasRuns = kWordsPerRun > 0;

template <typename Value>
static inline Value Load(const void* p) {
  Value value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

static inline void Store(Floats x, void* p) { __builtin_memcpy(p, &x, sizeof x); }
static inline float AsFloat(int32_t bits) { return Load<float>(&bits); }
static inline Ints Splat(int32_t x) { return Ints{} + x; }
static inline Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }
static inline Ints LoadPairs(const int16_t* p) { return Load<Ints>(p); }
static inline Floats LoadBfloat16(const uint16_t* p) {
  return Floats(Bits(Widen(reinterpret_cast<const int16_t*>(p))) << 16);
}

// The bits of |x|. As integers they order like the floats, with infinity and then NaN on top.
static inline Ints Magnitudes(Floats x) { return Ints(x) & INT32_MAX; }

template <typename Vector>
static inline Vector Larger(Vector x, Vector y) {
  return x > y ? x : y;
}

// Adding this leaves the nearest whole number in a float's lowest bits.
constexpr float kRounder = 0x1.8p23F;
static inline Ints RoundedPart(Floats shifted) { return Ints(Bits(shifted) - Bits(Splat(kRounder))); }

// e^x to about 2 ulp. Exactly 0 below -87, constant above 88, and NaN for NaN.
static inline Floats Exp(Floats x) {
  constexpr float kLowest = -87, kHighest = 88, kLog2E = 1.44269504F, kLn2High = 0.693359375F,
                  kLn2Low = -2.12194440e-4F;
  constexpr int kFractionBits = 23, kExponentBias = 127;
  const Floats capped = x > kHighest ? Splat(kHighest) : x;
  const Floats shifted = Fma(capped, Splat(kLog2E), Splat(kRounder)), twos = shifted - kRounder;
  const Floats rest = Fma(twos, Splat(-kLn2Low), Fma(twos, Splat(-kLn2High), capped));
  constexpr float kTaylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
  Floats series = Splat(1.0F / 720);
  QWEN_UNROLL for (const float coefficient : kTaylor) series = Fma(series, rest, Splat(coefficient));
  const auto power = Floats((Bits(RoundedPart(shifted)) + kExponentBias) << kFractionBits);
  return x < kLowest ? Floats{} : series * power;
}

// How many vectors wide a tile of this many rows can be: a power of two, up to `most`.
static constexpr int TileVectors(int rows, int most) {
  while (most > 1 && rows * most > kAccumulators) most /= 2;
  return most;
}

}  // namespace qwen
