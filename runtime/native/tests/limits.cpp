// Compiled once for each instruction set, with QWEN_LOOPS and QWEN_NAME set.
#include "tests/limits.h"

#include "kernels/vector.h"

namespace qwen {
namespace {

constexpr int kChains = kAccumulators * 3 / 2;  // enough to hide an instruction's latency, and all in registers
constexpr Index kRounds = 1 << 18, kAhead = 4096;

volatile int32_t unknown = 1;  // to the compiler, which must therefore do the work

Index Read(const uint8_t* bytes, Index count) {
  Ints all = {};
  for (const uint8_t* line = bytes; line < bytes + count; line += kCacheLine) {
    __builtin_prefetch(line + kAhead, 0, kToSecondCache);
    QWEN_UNROLL for (Index i = 0; i < kCacheLine; i += sizeof all) all |= Load<Ints>(line + i);
  }
  unknown = MaxOf(all);
  return count;
}

template <typename Vector, typename Step>
Index Repeat(Step step) {
  Vector sums[kChains];
  _Pragma("GCC unroll 32") for (Vector& sum : sums) sum = Vector(ToFloats(Splat(unknown)));
  for (Index round = 0; round < kRounds; ++round) {
    _Pragma("GCC unroll 32") for (Vector& sum : sums) sum = step(sum);
  }
  _Pragma("GCC unroll 32") for (const Vector& sum : sums) unknown = MaxOf(Ints(sum));
  return kRounds * kChains * kLanes;
}

Index MultiplyIntegers() {
  const Ints four = Splat(unknown);
#if defined(__ARM_FEATURE_MATMUL_INT8)
  const auto eights = int8x16_t(four);
  return 2 * kWordBytes * Repeat<Ints>([eights](Ints sum) { return vmmlaq_s32(sum, eights, eights); });
#else
  return kWordBytes * Repeat<Ints>([four](Ints sum) { return DotNibbles(sum, sum, four); });
#endif
}

Index MultiplyFloats() {
  const Floats x = ToFloats(Splat(unknown));
  return Repeat<Floats>([x](Floats sum) { return Fma(x, x, sum); });
}

}  // namespace

extern const LimitLoops QWEN_LOOPS = {QWEN_NAME, Read, MultiplyIntegers, MultiplyFloats};

}  // namespace qwen
