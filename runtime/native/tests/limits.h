// Loops that do nothing but read, or nothing but multiply and add. No kernel can be faster.
#pragma once

#include "kernels/kernels.h"

namespace qwen {

// Each returns how many bytes or multiply-adds it did.
struct LimitLoops {
  const char* name;  // of the instruction set
  Index (*read)(const uint8_t* bytes, Index count);
  Index (*int8)();
  Index (*int16)();
  Index (*floats)();
};

}  // namespace qwen
