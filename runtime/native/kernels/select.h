#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace qwen {

// The tables that this processor can run, fastest first. The scalar one is last.
std::vector<const Kernels*> UsableKernels();

// kNeonDot, with a product of its own for many rows. Only a processor that has i8mm may call this.
const Kernels& NeonI8mm();

}  // namespace qwen
