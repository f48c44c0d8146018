// The vector layer on AVX2, with AVX-VNNI or without. vector.h says what each name means.
#pragma once

#include <immintrin.h>

#include "kernels/kernels.h"

namespace qwen {

constexpr int kLanes = 8, kAccumulators = 8, kTileRows = 4;
using Floats = __m256;
using Ints = int32_t __attribute__((vector_size(32)));

static inline Floats Splat(float x) { return _mm256_set1_ps(x); }
static inline Floats Fma(Floats x, Floats y, Floats sum) { return _mm256_fmadd_ps(x, y, sum); }
static inline Floats AtLeast(Floats x, float least) { return _mm256_max_ps(Splat(least), x); }  // NaN stays

// Leaves the combination of all lanes in each.
template <typename Vector, typename Combine>
static inline Vector Fold(Vector x, Combine combine) {
  x = combine(x, Vector(_mm256_permute2f128_ps(__m256(x), __m256(x), 1)));
  x = combine(x, Vector(_mm256_permute_ps(__m256(x), _MM_SHUFFLE(1, 0, 3, 2))));
  return combine(x, Vector(_mm256_permute_ps(__m256(x), _MM_SHUFFLE(2, 3, 0, 1))));
}
template <typename Vector>
static inline auto SumOf(Vector x) {
  return Fold(x, [](Vector a, Vector b) { return a + b; })[0];
}
template <typename Vector>
static inline auto MaxOf(Vector x) {
  return Fold(x, [](Vector a, Vector b) { return a > b ? a : b; })[0];
}

static inline __m128i Load128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
static inline Ints Widen(const int8_t* p) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
static inline Ints Widen(const uint8_t* p) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(p))); }
static inline Ints Widen(const int16_t* p) { return Ints(_mm256_cvtepi16_epi32(Load128(p))); }
static inline Ints LoadPairs(const int8_t* p) { return Ints(_mm256_cvtepi8_epi16(Load128(p))); }
static inline __m128i Narrow(Ints x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}
static inline void StoreInt16(Ints x, int16_t* p) { _mm_storeu_si128(reinterpret_cast<__m128i*>(p), Narrow(x)); }
static inline void StoreBytes(Ints x, int8_t* p) { _mm_storeu_si64(p, _mm_packs_epi16(Narrow(x), Narrow(x))); }

static inline Floats LoadFloat16(const uint16_t* p) { return _mm256_cvtph_ps(Load128(p)); }
static inline Ints LoadTable(const uint8_t* p) { return Ints(_mm256_broadcastsi128_si256(Load128(p))); }
static inline Ints LookUp(Ints table, Ints x) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(x))); }
static inline Ints ZipFirst(Ints x, Ints y) { return Ints(_mm256_unpacklo_epi8(__m256i(x), __m256i(y))); }
static inline Ints ZipSecond(Ints x, Ints y) { return Ints(_mm256_unpackhi_epi8(__m256i(x), __m256i(y))); }
static inline Ints Unzip(Ints x, Ints y) { return Ints(_mm256_packus_epi16(__m256i(x), __m256i(y))); }

using PairSums = Ints;
constexpr int kPairRegisters = 1;
static inline Ints EndPairs(PairSums sum) { return sum; }

#ifdef __AVXVNNI__

constexpr int kWordsPerRun = 0, kByteOffset = 0;

static inline Ints DotBytes(Ints sum, Ints codes, Ints activations) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(activations)));
}
static inline Ints DotNibbles(Ints run, Ints codes, Ints activations) { return DotBytes(run, codes, activations); }
static inline Ints EndRun(Ints sum, Ints run) { return sum + run; }
static inline PairSums DotPairs(PairSums sum, Ints x, Ints y) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(x), __m256i(y)));
}

#else

// Products are summed in pairs, in 16 bits. Sixteen of 15 * 127 fit there, which is four words.
// Two of 255 * 127 do not, so bytes are centred, and each one's sign moves to its activation.
constexpr int kWordsPerRun = 4, kByteOffset = 128;

// Keeps the compiler from regrouping a chain of sums, which takes more registers than there are.
static inline Ints Pinned(Ints x) {
  asm("" : "+x"(x));
  return x;
}

static inline Ints EndRun(Ints sum, Ints run) {
  return sum + Ints(_mm256_madd_epi16(__m256i(run), _mm256_set1_epi16(1)));
}
static inline Ints DotNibbles(Ints run, Ints codes, Ints activations) {
  return Pinned(Ints(_mm256_add_epi16(__m256i(run), _mm256_maddubs_epi16(__m256i(codes), __m256i(activations)))));
}
static inline Ints DotBytes(Ints sum, Ints codes, Ints activations) {
  const __m256i signed_activations = _mm256_sign_epi8(__m256i(activations), __m256i(codes));
  return EndRun(sum, Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(codes)), signed_activations)));
}
static inline PairSums DotPairs(PairSums sum, Ints x, Ints y) {
  return Pinned(Ints(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(x), __m256i(y)))));
}

#endif

}  // namespace qwen
