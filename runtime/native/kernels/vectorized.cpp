// The table of one instruction set. This file is compiled once for each, with QWEN_TABLE and QWEN_NAME set.
#include "kernels/delta_rule.h"
#include "kernels/elementwise.h"
#include "kernels/float_packing.h"
#include "kernels/float_product.h"
#include "kernels/hadamard.h"
#include "kernels/integer_attention.h"
#include "kernels/low_rank.h"
#include "kernels/spread_product.h"
#include "kernels/tile_product.h"
#include "kernels/vector.h"

namespace qwen {
namespace {

int32_t Quantize(const float* x, Index columns, Index block, int8_t* codes, BlockSummary* summaries) {
  // Both halves are summed at once, the second in the upper 16 bits.
  static constexpr uint32_t kShifts[kWidestLanes] = {0, 0, 16, 16, 0, 0, 16, 16, 0, 0, 16, 16, 0, 0, 16, 16};
  const auto sum_halves = [](Ints lanes) { return SumOf(Ints(Bits(lanes) << Load<Bits>(kShifts))); };
  int32_t heaviest = 0;
  for (Index start = 0; start < columns; start += block) {
    Ints magnitudes = {};
    for (Index i = start; i < start + block; i += kLanes)
      magnitudes = Larger(magnitudes, Magnitudes(Load<Floats>(x + i)));
    const float largest = AsFloat(MaxOf(magnitudes));
    const float inverse = kLargestInt8 / Larger(largest, kSmallestRange);
    const Ints keep = Splat(largest < kInfinity ? -1 : 0);
    Ints sums = {}, sizes = {};
    for (Index i = start; i < start + block; i += kLanes) {
      const Ints rounded = RoundedPart(Load<Floats>(x + i) * inverse + kRounder) & keep;
      StoreBytes(rounded, codes + i);
      sums -= rounded;
      sizes += Larger(rounded, -rounded);
    }
    const int32_t both = sum_halves(sums), both_sizes = sum_halves(sizes);
    const auto first = static_cast<int16_t>(both), second = static_cast<int16_t>((both - first) >> 16);
    *summaries++ = {largest / kLargestInt8, first + second, {first, second}};
    heaviest = Larger(heaviest, Larger(both_sizes & 0xFFFF, both_sizes >> 16));
  }
  return heaviest;
}

float Dot(const float* x, const float* y, Index count) {
  Floats sums = {};
  for (Index i = 0; i < count; i += kLanes) sums = Fma(Load<Floats>(x + i), Load<Floats>(y + i), sums);
  return SumOf(sums);
}

float Max(const float* x, Index count) {
  Floats largest = Splat(-kInfinity);
  Ints magnitudes = {};
  for (Index i = 0; i < count; i += kLanes) {
    largest = Larger(largest, Load<Floats>(x + i));
    magnitudes = Larger(magnitudes, Magnitudes(Load<Floats>(x + i)));
  }
  return AsFloat(MaxOf(magnitudes)) < kInfinity ? MaxOf(largest) : kNan;
}

Exponentials Exponentiate(float* x, Index count) {
  Floats largest = Splat(-kInfinity), sums = {};
  for (Index i = 0; i < count; i += kLanes) largest = Larger(largest, Load<Floats>(x + i));
  const float max = MaxOf(largest);
  for (Index i = 0; i < count; i += kLanes) {
    const Floats weights = Exp(Load<Floats>(x + i) - max);
    Store(weights, x + i);
    sums += weights;
  }
  return {max, SumOf(sums)};
}

void Gate(const float* pairs, Index rows, float* out, Index out_stride) {
  for (Index row = 0; row < rows; ++row, pairs += kPanelRows, out += out_stride) {
    for (Index i = 0; i < kGatedRows; i += kLanes) {
      const auto gates = Load<Floats>(pairs + i);
      Store(gates / (Exp(-gates) + 1.0F) * Load<Floats>(pairs + kGatedRows + i), out + i);
    }
  }
}

void SigmoidGate(const float* x, const float* gates, Index count, float* out) {
  for (Index i = 0; i < count; i += kLanes)
    Store(Load<Floats>(x + i) / (Exp(-Load<Floats>(gates + i)) + 1.0F), out + i);
}

}  // namespace

const Kernels QWEN_TABLE = {.name = QWEN_NAME,
                            .quantize = Quantize,
                            .hadamard = Hadamard,
                            .multiply = Multiply,
                            .multiply_floats = MultiplyFloats,
                            .index_step = IndexStep,
                            .multiply_tile = MultiplyTile,
                            .dot = Dot,
                            .max = Max,
                            .exponentiate = Exponentiate,
                            .gate = Gate,
                            .measure = Measure,
                            .to_int16 = ToInt16,
                            .attend_int16 = AttendInIntegers<int16_t>,
                            .attend_int8 = AttendInIntegers<int8_t>,
                            .delta_step = StepDelta,
                            .sigmoid_gate = SigmoidGate,
                            .project = Project,
                            .expand = Expand,
                            .blend = Blend,
                            .scale = Scale,
                            .rotate = Rotate};

}  // namespace qwen
