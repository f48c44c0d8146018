#include "kernels/select.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace qwen {
namespace {

#if defined(QWEN_HAS_AVX_VNNI)
// Older compilers have no name for this in __builtin_cpu_supports.
bool HasAvxVnni() {
  constexpr unsigned kLeaf = 7, kSubleaf = 1, kBit = 1U << 4;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(kLeaf, kSubleaf, &eax, &ebx, &ecx, &edx) != 0 && (eax & kBit) != 0;
}
#endif

#if defined(QWEN_HAS_NEON_I8MM)
bool HasI8mm() {
#if defined(__linux__)
  constexpr unsigned long kBit = 1UL << 13;  // HWCAP2_I8MM, which older headers lack
  return (getauxval(AT_HWCAP2) & kBit) != 0;
#elif defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present != 0;
#else
  return false;
#endif
}
#endif

}  // namespace

std::vector<const Kernels*> UsableKernels() {
  std::vector<const Kernels*> usable;
#if defined(QWEN_HAS_AVX512_VNNI)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    usable.push_back(&kAvx512Vnni);
  }
#endif
#if defined(QWEN_HAS_AVX2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // all that have these have F16C
#if defined(QWEN_HAS_AVX_VNNI)
    if (HasAvxVnni()) usable.push_back(&kAvxVnni);
#endif
    usable.push_back(&kAvx2);
  }
#endif
#if defined(QWEN_HAS_NEON_DOT) && defined(__linux__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) usable.push_back(&kNeonDot);
#elif defined(QWEN_HAS_NEON_DOT) && defined(__APPLE__)
  usable.push_back(&kNeonDot);
#endif
#if defined(QWEN_HAS_NEON_I8MM)
  if (!usable.empty() && HasI8mm()) usable.insert(usable.begin(), &NeonI8mm());  // it needs the dot product too
#endif
  usable.push_back(&kScalar);
  return usable;
}

}  // namespace qwen
