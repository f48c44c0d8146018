#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace qwen {

// The tables that this processor can run, fastest first. The scalar one is last.
std::vector<const Kernels*> UsableKernels();

}  // namespace qwen
