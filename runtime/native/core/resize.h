// Pictures to the size that a vision tower takes.
#pragma once

#include <cstdint>

#include "core/common.h"

namespace qwen {

struct PictureSize {
  Index height, width;
};

// Of RGB pixels, row after row. The result is that of Pillow's bicubic filter, bit for bit.
void Resize(const uint8_t* source, PictureSize from, uint8_t* target, PictureSize to);

}  // namespace qwen
