// RMSNorm, of a head or of the residual stream.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/common.h"

namespace qwen {

struct Norm {
  std::vector<float> gains;
  float epsilon = 0;

  void Apply(const Kernels& kernels, const float* x, float* out) const {
    const auto count = static_cast<Index>(gains.size());
    const float mean_square = kernels.dot(x, x, count) / static_cast<float>(count);
    // Squares that overflow would otherwise turn the row to zeros, without a sign.
    const float factor = std::isfinite(mean_square) ? 1 / std::sqrt(mean_square + epsilon) : NAN;
    kernels.scale(x, gains.data(), factor, 0, count, out);
  }
};

// Rows of the residual stream, with an update that has yet to be added. Their sum goes to `total`.
struct Stream {
  const float* residual;
  const float* update;  // may be null
  float* total;

  void AddAndNorm(const Kernels& kernels, const Norm& norm, Index row, float* out) const {
    const auto width = static_cast<Index>(norm.gains.size());
    const Index start = row * width;
    if (update != nullptr) {
      kernels.blend(residual + start, 1, update + start, 1, width, total + start);
    } else {
      std::copy_n(residual + start, width, total + start);
    }
    norm.Apply(kernels, total + start, out);
  }
};

}  // namespace qwen
