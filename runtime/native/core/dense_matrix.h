// A float matrix: the final gain of a rotated model. The file has it as [inputs][outputs].
#pragma once

#include <algorithm>
#include <cstring>

#include "core/memory.h"

namespace qwen {

// Packed as float[outputs / 16][inputs][16], so that each strip of outputs is one stream.
class DenseMatrix {
 public:
  DenseMatrix(Index inputs, Index outputs)
      : inputs_(inputs), outputs_(outputs), buffer_(CheckedBytes(inputs, outputs)) {}

  void Pack(const WeightFile& file, Index offset) {
    const Index bytes = CheckedBytes(inputs_, outputs_);
    const uint8_t* source = file.Bytes(offset, bytes);
    for (Index input = 0; input < inputs_; ++input) {
      for (Index strip = 0; strip < outputs_ / kStrip; ++strip) {
        const uint8_t* part = source + (input * outputs_ + strip * kStrip) * sizeof(float);
        std::memcpy(Strip(strip) + input * kStrip, part, kStrip * sizeof(float));
      }
    }
    file.Release(source, bytes);
  }

  void Multiply(const Machine& machine, const float* x, Index rows, float* out) const {
    machine.will_read({buffer_.data(), CheckedBytes(inputs_, outputs_)});
    machine.run(outputs_ / kStrip, [&](Index strip) {
      machine.kernels.multiply_tile({.a = x,
                                     .b = Strip(strip),
                                     .c = out + strip * kStrip,
                                     .a_stride = inputs_,
                                     .c_stride = outputs_,
                                     .rows = rows,
                                     .depth = inputs_,
                                     .width = kStrip,
                                     .add = false,
                                     .next_b = Strip(strip) + std::min(kAhead, inputs_) * kStrip});
    });
  }

  [[nodiscard]] Index inputs() const { return inputs_; }
  [[nodiscard]] Index outputs() const { return outputs_; }

 private:
  static constexpr Index kStrip = kWidestLanes, kAhead = 32;

  static Index CheckedBytes(Index inputs, Index outputs) {
    Require(IsDimension(inputs) && IsDimension(outputs) && outputs % kStrip == 0,
            "a float matrix of {} x {} is out of range", inputs, outputs);
    return inputs * outputs * static_cast<Index>(sizeof(float));
  }
  [[nodiscard]] float* Strip(Index strip) const {
    return reinterpret_cast<float*>(buffer_.data()) + strip * inputs_ * kStrip;
  }

  Index inputs_, outputs_;
  Buffer buffer_;
};

}  // namespace qwen
