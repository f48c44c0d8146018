// What this processor and its system offer. The compiler's own __builtin_cpu_supports needs a runtime library that not
// every toolchain has, and zig's always says no.
#pragma once

namespace qwen {

// Each instruction set is true only with all else that its kernels use.
struct Processor {
  bool avx2, avx_vnni, avx512_vnni, neon_dot, neon_i8mm;
  bool is_amd;
};

const Processor& ThisProcessor();

// Weights that are read once need not push all else out of the caches. That has been seen to pay only on AMD's.
static inline bool FavoursFleetingReads() { return ThisProcessor().is_amd; }

}  // namespace qwen
