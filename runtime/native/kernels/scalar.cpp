// Every kernel in its plainest form: the reference that the others are tested against.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/bfloat16.h"
#include "kernels/elementwise.h"
#include "kernels/kernels.h"

namespace qwen {
namespace {

// A half is a sign, 5 bits of exponent and 10 of fraction. Its smallest step is 2^-24.
constexpr int kHalfFractionBits = 10, kHalfSmallestPower = -24;
constexpr uint16_t kHalfSign = 0x8000, kHalfInfinity = 0x7C00, kHalfNan = 0x7E00;

float FromHalf(uint16_t half) {
  const int size = half & ~kHalfSign;
  if (size >= kHalfInfinity) return NAN;
  const int shift = std::max((size >> kHalfFractionBits) - 1, 0);
  const float value = std::ldexp(static_cast<float>(size - (shift << kHalfFractionBits)), kHalfSmallestPower + shift);
  return (half & kHalfSign) != 0 ? -value : value;
}

uint16_t ToHalf(float value) {
  const float size = std::abs(value);
  if (!(size <= kLargestHalf)) return kHalfNan;
  const int shift = size == 0 ? 0 : std::max(std::ilogb(size) - kHalfFractionBits - kHalfSmallestPower, 0);
  const auto steps = static_cast<int>(std::lrint(std::ldexp(size, -kHalfSmallestPower - shift)));
  return static_cast<uint16_t>((std::signbit(value) ? kHalfSign : 0) | ((shift << kHalfFractionBits) + steps));
}

void Quantize(const float* x, Index columns, Index block, int8_t* codes, BlockSummary* summaries) {
  for (Index start = 0; start < columns; start += block) {
    float largest = 0;
    for (Index i = start; i < start + block; ++i) {
      if (std::isnan(x[i]) || std::abs(x[i]) > largest) largest = std::abs(x[i]);
    }
    const float inverse = kLargestInt8 / std::max(largest, kSmallestRange);
    int32_t sum = 0;
    for (Index i = start; i < start + block; ++i) {
      codes[i] = static_cast<int8_t>(std::isfinite(largest) ? std::lrint(x[i] * inverse) : 0);
      sum += codes[i];
    }
    summaries[start / block] = {largest / kLargestInt8, -sum};
  }
}

int CodeAt(const uint8_t* words, Index bits, Index lane, Index column) {
  const auto byte_of = [&](Index word) { return words[(word * kPanelRows + lane) * kWordBytes + column % kWordBytes]; };
  const Index four = column / kWordBytes;
  if (bits == 8) return byte_of(four);
  if (bits == 4) return (byte_of(four / 2) >> (four % 2 * 4)) & 0x0F;
  const Index extra = bits - 4, parts = 8 / extra, part = four % parts, group = four / parts * (1 + parts / 2);
  const int high = (byte_of(group) >> (part * extra)) & ((1 << extra) - 1);
  return high << 4 | ((byte_of(group + 1 + part / 2) >> (part % 2 * 4)) & 0x0F);
}

float MultiplyOne(const Panel& panel, const Activations& activations, Index row, Index lane) {
  const Index blocks = panel.columns / panel.block, code_bytes = kPanelRows * panel.block * panel.bits / 8;
  float total = 0;
  for (Index term = row * activations.terms; term < (row + 1) * activations.terms; ++term) {
    for (Index block = 0; block < blocks; ++block) {
      const uint8_t* words = panel.blocks + block * (code_bytes + kPanelScaleBytes);
      const int8_t* codes = activations.codes + term * panel.columns + block * panel.block;
      const int zero = panel.zeros != nullptr ? panel.zeros[block * kPanelRows + lane] : 1 << (panel.bits - 1);
      int32_t sum = 0;
      for (Index i = 0; i < panel.block; ++i) sum += (CodeAt(words, panel.bits, lane, i) - zero) * codes[i];
      const float scale = reinterpret_cast<const int16_t*>(words + code_bytes)[lane];
      total = std::fma(static_cast<float>(sum), scale * activations.summaries[term * blocks + block].scale, total);
    }
  }
  return total * panel.row_scales[lane] + (panel.bias != nullptr ? panel.bias[lane] : 0);
}

void Multiply(const Panel& panel, const Activations& activations, Index rows, float* out, Index out_stride) {
  for (Index row = 0; row < rows; ++row) {
    for (Index lane = 0; lane < kPanelRows; ++lane) {
      out[row * out_stride + lane] = MultiplyOne(panel, activations, row, lane);
    }
  }
}

float ElementAt(const void* data, Element element, Index index) {
  if (element == Element::kFloat) return static_cast<const float*>(data)[index];
  if (element == Element::kHalf) return FromHalf(static_cast<const uint16_t*>(data)[index]);
  return static_cast<const int8_t*>(data)[index];
}

void MultiplyTile(const TileProduct& p) {
  for (Index row = 0; row < p.rows; ++row) {
    for (Index column = 0; column < p.width; ++column) {
      float& sum = p.c[row * p.c_stride + column];
      if (!p.add) sum = 0;
      for (Index k = 0; k < p.depth; ++k) {
        sum = std::fma(p.a[row * p.a_stride + k], ElementAt(p.b, p.element, k * p.width + column), sum);
      }
    }
  }
}

float Dot(const float* x, const float* y, Index count) {
  float sum = 0;
  for (Index i = 0; i < count; ++i) sum += x[i] * y[i];
  return sum;
}

float Max(const float* x, Index count) {
  return std::all_of(x, x + count, [](float value) { return std::isfinite(value); }) ? *std::max_element(x, x + count)
                                                                                     : NAN;
}

Exponentials Exponentiate(float* x, Index count) {
  Exponentials result{*std::max_element(x, x + count), 0};
  for (Index i = 0; i < count; ++i) {
    x[i] = std::exp(x[i] - result.max);
    result.sum += x[i];
  }
  return result;
}

void Gate(const float* pairs, Index rows, float* out, Index out_stride) {
  for (Index row = 0; row < rows; ++row, pairs += kPanelRows, out += out_stride) {
    for (Index i = 0; i < kGatedRows; ++i) out[i] = pairs[i] / (1 + std::exp(-pairs[i])) * pairs[kGatedRows + i];
  }
}

void ToHalves(const float* x, Index count, uint16_t* out) { std::transform(x, x + count, out, ToHalf); }

float RescaleQuery(const float* x, const uint16_t* scales, const uint16_t* centres, Index count, float* out) {
  float sum = 0;
  for (Index i = 0; i < count; ++i) {
    out[i] = x[i] * FromBfloat16(scales[i]);
    sum += x[i] * FromBfloat16(centres[i]);
  }
  return sum;
}

void StepDelta(const DeltaStep& s) {
  for (Index token = 0; token < s.tokens; ++token) {
    const float *from = token == 0 ? s.from : s.to, *query = s.queries + token * s.depth,
                *key = s.keys + token * s.depth;
    float* values = s.values + token * s.value_stride;
    for (Index column = 0; column < s.width; ++column) {
      float known = 0, read = 0;
      for (Index row = 0; row < s.depth; ++row) known = std::fma(key[row], from[row * s.width + column], known);
      const float write = (values[column] - known * s.kept[token]) * s.strengths[token];
      for (Index row = 0; row < s.depth; ++row) {
        const Index at = row * s.width + column;
        s.to[at] = std::fma(key[row], write, from[at] * s.kept[token]);
        read = std::fma(query[row], s.to[at], read);
      }
      values[column] = read;
    }
  }
}

void SigmoidGate(const float* x, const float* gates, Index count, float* out) {
  for (Index i = 0; i < count; ++i) out[i] = x[i] / (1 + std::exp(-gates[i]));
}

}  // namespace

const Kernels kScalar = {.name = "scalar",
                         .quantize = Quantize,
                         .multiply = Multiply,
                         .multiply_tile = MultiplyTile,
                         .dot = Dot,
                         .max = Max,
                         .exponentiate = Exponentiate,
                         .gate = Gate,
                         .to_halves = ToHalves,
                         .rescale_query = RescaleQuery,
                         .delta_step = StepDelta,
                         .sigmoid_gate = SigmoidGate,
                         .blend = Blend,
                         .scale = Scale,
                         .rotate = Rotate};

}  // namespace qwen
