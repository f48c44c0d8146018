#include "kernels/select.h"

#include "kernels/processor.h"

namespace qwen {

std::vector<const Kernels*> UsableKernels() {
  std::vector<const Kernels*> usable;
#if defined(QWEN_HAS_AVX512_VNNI)
  if (ThisProcessor().avx512_vnni) usable.push_back(&kAvx512Vnni);
#endif
#if defined(QWEN_HAS_AVX_VNNI)
  if (ThisProcessor().avx_vnni) usable.push_back(&kAvxVnni);
#endif
#if defined(QWEN_HAS_AVX2)
  if (ThisProcessor().avx2) usable.push_back(&kAvx2);
#endif
#if defined(QWEN_HAS_NEON_I8MM)
  if (ThisProcessor().neon_i8mm) usable.push_back(&NeonI8mm());
#endif
#if defined(QWEN_HAS_NEON_DOT)
  if (ThisProcessor().neon_dot) usable.push_back(&kNeonDot);
#endif
  usable.push_back(&kScalar);
  return usable;
}

}  // namespace qwen
