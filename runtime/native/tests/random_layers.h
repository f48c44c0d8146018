// Layers with random weights, for the programs that drive core/ without ONNX Runtime.
#pragma once

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "core/attention.h"
#include "core/delta_net.h"
#include "core/stored_floats.h"
#include "core/stored_matrix.h"

namespace qwen {

using Floats = std::vector<float>;

inline Machine OneThread(const Kernels& kernels) {
  return {kernels, [](Index count, const Task& task) {
            for (Index number = 0; number < count; ++number) task(number);
          }};
}

// A data file that grows as layers are drawn. The same calls give the same weights.
class RandomLayers {
 public:
  static constexpr float kEpsilon = 1e-6F;

  [[nodiscard]] WeightFile file() const { return {bytes_.data(), static_cast<Index>(bytes_.size()), false}; }

  Floats Values(Index count, float largest = 1) {
    std::uniform_real_distribution<float> uniform(-largest, largest);
    Floats values(count);
    for (float& value : values) value = uniform(random_);
    return values;
  }

  Index AddFloats(Index count, float largest = 1) {
    const size_t offset = bytes_.size(), length = count * sizeof(float);
    bytes_.resize(offset + length);
    std::memcpy(&bytes_[offset], Values(count, largest).data(), length);
    return static_cast<Index>(offset);
  }

  MatrixSpec AddMatrix(Index rows, Index columns, Index bits, Index block, bool zero_points = false) {
    const Index stored = bits == 4 ? 4 : 8, blocks = columns / block, levels = stored == bits ? 256 : 1 << bits;
    return {.rows = rows,
            .columns = columns,
            .bits = stored,
            .block = block,
            .codes = AddBytes(rows * columns * stored / 8, levels),
            .scales = AddFloats(rows * blocks, 1 / static_cast<float>(1 << bits)),
            .zeros = zero_points ? AddBytes(rows * DivideUp(blocks * stored, 8), levels) : kAbsent,
            .order = kAbsent,
            .used_bits = bits,
            .turned = false,
            .short_scales = false};
  }

  // Its values fit every form, and one in some thousands is not in the table of the indexed one.
  FloatSpec AddFloatMatrix(Index rows, Index columns, FloatForm held, bool transposed = true) {
    FloatSpec spec{rows, columns, AddFloats(rows * columns), transposed, FloatForm::kFloat32, held, {}};
    for (Index at = spec.values; at < static_cast<Index>(bytes_.size()); at += sizeof(float)) {
      float value = 0;
      std::memcpy(&value, &bytes_[at], sizeof value);
      value = FromBfloat16(ToBfloat16(std::round(value * 0x1p24F) * 0x1p-24F));
      std::memcpy(&bytes_[at], &value, sizeof value);
    }
    for (Index index = 0; index < kHighBytes; ++index) spec.high_bytes[index] = 0x3F - index / 2 + index % 2 * 0x80;
    return spec;
  }

  Attention MakeAttention(Index heads, Index kv_heads, Index head_dim, Element element) {
    Floats frequencies(head_dim / 2);
    for (size_t pair = 0; pair < frequencies.size(); ++pair)
      frequencies[pair] = std::pow(1e-6F, static_cast<float>(pair) / static_cast<float>(frequencies.size()));
    Attention layer({.heads = heads,
                     .kv_heads = kv_heads,
                     .head_dim = head_dim,
                     .layer = 0,
                     .layers = 1,
                     .gated = false,
                     .window = 0,
                     .q_norm = AddFloats(head_dim),
                     .k_norm = AddFloats(head_dim),
                     .epsilon = kEpsilon,
                     .frequencies = frequencies,
                     .element = element});
    layer.Load(file());
    return layer;
  }

  DeltaNet MakeDeltaNet(Index key_heads, Index value_heads, Index head_dim) {
    constexpr Index kTaps = 4;
    DeltaNet layer({.key_heads = key_heads,
                    .value_heads = value_heads,
                    .key_dim = head_dim,
                    .value_dim = head_dim,
                    .kernel = kTaps,
                    .layer = 0,
                    .layers = 1,
                    .conv = AddFloats((2 * key_heads + value_heads) * head_dim * kTaps),
                    .decay_rate = AddFloats(value_heads, 0.01F),
                    .step_bias = AddFloats(value_heads),
                    .gain = AddFloats(head_dim),
                    .epsilon = kEpsilon});
    layer.Load(file());
    return layer;
  }

 private:
  // Each is one of `levels` values around the middle one.
  Index AddBytes(Index count, Index levels) {
    const auto offset = static_cast<Index>(bytes_.size());
    while (count-- > 0) bytes_.push_back(128 - levels / 2 + ((random_() >> 8) & (levels - 1)));
    return offset;
  }

  std::vector<uint8_t> bytes_;
  std::minstd_rand random_;
};

}  // namespace qwen
