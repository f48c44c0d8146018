// The vector layer on 64-bit Arm with the dot-product extension. vector.h says what each name means.
#pragma once

#include <arm_neon.h>

#include "kernels/kernels.h"

namespace qwen {

constexpr int kLanes = 4, kAccumulators = 16, kTileRows = 4;
constexpr int kWordsPerRun = 0, kByteOffset = 128;  // the dot product takes signed bytes
using Floats = float32x4_t;
using Ints = int32x4_t;

static inline Floats Splat(float x) { return vdupq_n_f32(x); }
static inline Floats Fma(Floats x, Floats y, Floats sum) { return vfmaq_f32(sum, x, y); }
static inline Floats AtLeast(Floats x, float least) { return vmaxq_f32(Splat(least), x); }  // NaN stays
static inline float SumOf(Floats x) { return vaddvq_f32(x); }
static inline float MaxOf(Floats x) { return vmaxvq_f32(x); }
static inline int32_t SumOf(Ints x) { return vaddvq_s32(x); }
static inline int32_t MaxOf(Ints x) { return vmaxvq_s32(x); }

static inline uint32x2_t LoadWord(const void* p) {
  uint32_t word = 0;
  __builtin_memcpy(&word, p, sizeof word);
  return vdup_n_u32(word);
}
static inline Ints Widen(const int8_t* p) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(LoadWord(p)))));
}
static inline Ints Widen(const uint8_t* p) {
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(LoadWord(p))))));
}
static inline Ints Widen(const int16_t* p) { return vmovl_s16(vld1_s16(p)); }
static inline Ints LoadPairs(const int8_t* p) { return vreinterpretq_s32_s16(vmovl_s8(vld1_s8(p))); }
static inline void StoreInt16(Ints x, int16_t* p) { vst1_s16(p, vmovn_s32(x)); }
static inline void StoreBytes(Ints x, int8_t* p) {
  const int16x4_t shorts = vmovn_s32(x);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
  __builtin_memcpy(p, &bytes, kLanes);
}

static inline Floats LoadFloat16(const uint16_t* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
static inline Ints LoadTable(const uint8_t* p) { return Ints(vld1q_u8(p)); }
static inline Ints LookUp(Ints table, Ints x) { return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(x))); }
static inline Ints ZipFirst(Ints x, Ints y) { return Ints(vzip1q_u8(uint8x16_t(x), uint8x16_t(y))); }
static inline Ints ZipSecond(Ints x, Ints y) { return Ints(vzip2q_u8(uint8x16_t(x), uint8x16_t(y))); }
static inline Ints Unzip(Ints x, Ints y) { return Ints(vuzp1q_u8(uint8x16_t(x), uint8x16_t(y))); }

// A pair's two products are summed apart, and meet only at the end.
struct PairSums {
  Ints low, high;
};
constexpr int kPairRegisters = 2;
static inline PairSums DotPairs(PairSums sum, Ints x, Ints y) {
  const int16x8_t left = vreinterpretq_s16_s32(x), right = vreinterpretq_s16_s32(y);
  return {vmlal_s16(sum.low, vget_low_s16(left), vget_low_s16(right)), vmlal_high_s16(sum.high, left, right)};
}
static inline Ints EndPairs(PairSums sum) { return vpaddq_s32(sum.low, sum.high); }

static inline Ints DotBytes(Ints sum, Ints codes, Ints activations) {
  return vdotq_s32(sum, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(activations));
}
static inline Ints DotNibbles(Ints run, Ints codes, Ints activations) { return DotBytes(run, codes, activations); }
static inline Ints EndRun(Ints sum, Ints run) { return sum + run; }

}  // namespace qwen
