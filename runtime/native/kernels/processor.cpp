#include "kernels/processor.h"

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace qwen {
namespace {

[[maybe_unused]] bool HasAll(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

#if defined(__x86_64__)

struct Leaf {
  unsigned eax, ebx, ecx, edx;
};

// Zeros, if the processor has no such leaf.
Leaf Cpuid(unsigned number, unsigned subleaf) {
  Leaf leaf{};
  __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

// Those that the system keeps when it switches threads. No others can be used, whatever the processor has.
uint32_t SavedRegisters() {
  uint32_t low = 0, high = 0;  // NOLINT(misc-const-correctness): the instruction writes them
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

Processor Detect() {
  constexpr uint32_t kYmm = 0x06, kZmm = 0xE0, kAvxVnni = 1U << 4;  // older headers have no name for the last
  const Leaf basic = Cpuid(1, 0), extended = Cpuid(7, 0);
  const uint32_t saved = HasAll(basic.ecx, bit_OSXSAVE) ? SavedRegisters() : 0;
  Processor found{};
  found.avx2 = HasAll(saved, kYmm) && HasAll(basic.ecx, bit_AVX | bit_FMA | bit_F16C) && HasAll(extended.ebx, bit_AVX2);
  found.avx_vnni = found.avx2 && extended.eax >= 1 && HasAll(Cpuid(7, 1).eax, kAvxVnni);
  found.avx512_vnni = found.avx2 && HasAll(saved, kZmm) && HasAll(extended.ecx, bit_AVX512VNNI) &&
                      HasAll(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL);
  found.is_amd = Cpuid(0, 0).ebx == signature_AMD_ebx;
  return found;
}

#elif defined(__aarch64__) && defined(__linux__)

Processor Detect() {
  constexpr uint64_t kDot = 1U << 20, kI8mm = 1U << 13;  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack
  Processor found{};
  found.neon_dot = HasAll(getauxval(AT_HWCAP), kDot);
  found.neon_i8mm = found.neon_dot && HasAll(getauxval(AT_HWCAP2), kI8mm);
  return found;
}

#elif defined(__aarch64__) && defined(__APPLE__)

Processor Detect() {
  int present = 0;
  size_t size = sizeof present;
  Processor found{};
  found.neon_dot = true;  // every Mac's has it
  found.neon_i8mm = sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present != 0;
  return found;
}

#else

Processor Detect() { return {}; }

#endif

}  // namespace

const Processor& ThisProcessor() {
  static const Processor processor = Detect();
  return processor;
}

}  // namespace qwen
