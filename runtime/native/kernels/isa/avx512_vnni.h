// The vector layer on AVX-512 with VNNI. vector.h says what each name means.
#pragma once

#include <immintrin.h>

#include "kernels/kernels.h"

namespace qwen {

constexpr int kLanes = 16, kAccumulators = 16, kTileRows = 8;
constexpr int kWordsPerRun = 0, kByteOffset = 0;
using Floats = __m512;
using Ints = int32_t __attribute__((vector_size(64)));

static inline Floats Splat(float x) { return _mm512_set1_ps(x); }
static inline Floats Fma(Floats x, Floats y, Floats sum) { return _mm512_fmadd_ps(x, y, sum); }
static inline Floats AtLeast(Floats x, float least) { return _mm512_max_ps(Splat(least), x); }  // NaN stays
static inline float SumOf(Floats x) { return _mm512_reduce_add_ps(x); }
static inline float MaxOf(Floats x) { return _mm512_reduce_max_ps(x); }
static inline int32_t SumOf(Ints x) { return _mm512_reduce_add_epi32(__m512i(x)); }
static inline int32_t MaxOf(Ints x) { return _mm512_reduce_max_epi32(__m512i(x)); }

static inline __m128i Load128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
static inline __m256i Load256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
static inline Ints Widen(const int8_t* p) { return Ints(_mm512_cvtepi8_epi32(Load128(p))); }
static inline Ints Widen(const uint8_t* p) { return Ints(_mm512_cvtepu8_epi32(Load128(p))); }
static inline Ints Widen(const int16_t* p) { return Ints(_mm512_cvtepi16_epi32(Load256(p))); }
static inline Ints LoadPairs(const int8_t* p) { return Ints(_mm512_cvtepi8_epi16(Load256(p))); }
static inline void StoreInt16(Ints x, int16_t* p) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtepi32_epi16(__m512i(x)));
}
static inline void StoreBytes(Ints x, int8_t* p) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(__m512i(x)));
}

static inline Floats LoadFloat16(const uint16_t* p) { return _mm512_cvtph_ps(Load256(p)); }
static inline Ints LoadTable(const uint8_t* p) { return Ints(_mm512_broadcast_i32x4(Load128(p))); }
static inline Ints LookUp(Ints table, Ints x) { return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(x))); }
static inline Ints ZipFirst(Ints x, Ints y) { return Ints(_mm512_unpacklo_epi8(__m512i(x), __m512i(y))); }
static inline Ints ZipSecond(Ints x, Ints y) { return Ints(_mm512_unpackhi_epi8(__m512i(x), __m512i(y))); }
static inline Ints Unzip(Ints x, Ints y) { return Ints(_mm512_packus_epi16(__m512i(x), __m512i(y))); }

using PairSums = Ints;
constexpr int kPairRegisters = 1;
static inline PairSums DotPairs(PairSums sum, Ints x, Ints y) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(x), __m512i(y)));
}
static inline Ints EndPairs(PairSums sum) { return sum; }

static inline Ints DotBytes(Ints sum, Ints codes, Ints activations) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(activations)));
}
static inline Ints DotNibbles(Ints run, Ints codes, Ints activations) { return DotBytes(run, codes, activations); }
static inline Ints EndRun(Ints sum, Ints run) { return sum + run; }

}  // namespace qwen
