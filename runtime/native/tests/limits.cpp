// Compiled once for each instruction set, with QWEN_LOOPS and QWEN_NAME set.
#include "tests/limits.h"

#include "kernels/vector.h"

namespace qwen {
namespace {

constexpr int kRegisters = kAccumulators * 3 / 2;  // of sums: enough to hide an instruction's latency
constexpr Index kRounds = 1 << 18, kAhead = 1024, kStreams = 4, kSkew = 17 * kCacheLine;

volatile int32_t unknown = 1;  // to the compiler, which must therefore do the work

Index Read(const uint8_t* bytes, Index count) {
  Ints all = {};
  const Index part = count / kStreams - kSkew;
  for (const uint8_t* line = bytes; line < bytes + part; line += kCacheLine) {
    QWEN_UNROLL for (Index stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(line + stream * part + kAhead, 0, kToSecondCache);
      QWEN_UNROLL for (Index i = 0; i < kCacheLine; i += sizeof all) all |= Load<Ints>(line + stream * part + i);
    }
  }
  unknown = MaxOf(all);
  return kStreams * part;
}

// Makes the compiler take x for a new value, at no cost.
Ints Renewed(Ints& x) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// step(sum, x) adds products of x to a sum, which takes `Registers` registers. end(sum) gives it as one vector.
template <typename Sum, int Registers, typename Step, typename End>
Index Repeat(Step step, End end) {
  constexpr int kChains = kRegisters / Registers;
  Ints x = Ints(ToFloats(Splat(unknown)));
  Sum sums[kChains] = {};
  for (Index round = 0; round < kRounds; ++round) {
    _Pragma("GCC unroll 32") for (Sum& sum : sums) sum = step(sum, Renewed(x));
  }
  _Pragma("GCC unroll 32") for (const Sum& sum : sums) unknown = MaxOf(end(sum));
  return kRounds * kChains * kLanes;
}

Index MultiplyInt8() {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  constexpr Index kInLane = 2 * kWordBytes;
  const auto step = [](Ints sum, Ints x) { return vmmlaq_s32(sum, int8x16_t(x), int8x16_t(x)); };
#else
  constexpr Index kInLane = kWordBytes;
  const auto step = [](Ints sum, Ints x) { return DotNibbles(sum, x, x); };
#endif
  return kInLane * Repeat<Ints, 1>(step, [](Ints sum) { return sum; });
}

Index MultiplyInt16() {
  return 2 * Repeat<PairSums, kPairRegisters>([](PairSums sum, Ints x) { return DotPairs(sum, x, x); }, EndPairs);
}

Index MultiplyFloats() {
  return Repeat<Floats, 1>([](Floats sum, Ints x) { return Fma(Floats(x), Floats(x), sum); },
                           [](Floats sum) { return Ints(sum); });
}

}  // namespace

extern const LimitLoops QWEN_LOOPS = {QWEN_NAME, Read, MultiplyInt8, MultiplyInt16, MultiplyFloats};

}  // namespace qwen
