// Holds every instruction set that this processor or emulator has to the scalar kernels, on odd shapes.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/bfloat16.h"
#include "kernels/select.h"

namespace qwen {
namespace {

using Floats = std::vector<float>;

constexpr float kRounding = 2e-6F;  // relative to the largest result, where the order of a sum may differ

// Runs the same draws whatever the kernels are. Each case returns all that its kernel wrote.
class Cases {
 public:
  explicit Cases(const Kernels& kernels) : kernels_(kernels) {}

  Floats Quantize() {
    const Index block = Index{16} << Below(5), columns = block * (1 + Below(3));
    Floats x = Normal(columns);
    const float rare[] = {0, 1e-38F, 3e38F, INFINITY, NAN};
    if (Below(2) == 0) x[Below(columns)] = rare[Below(5)];
    if (Below(8) == 0) std::fill_n(x.begin(), block, 0);
    std::vector<int8_t> codes(columns);
    std::vector<BlockSummary> summaries(columns / block);
    kernels_.quantize(x.data(), columns, block, codes.data(), summaries.data());
    Floats out(codes.begin(), codes.end());
    for (const BlockSummary& summary : summaries) {
      out.insert(out.end(), {summary.scale, static_cast<float>(summary.negated_sum)});
    }
    return out;
  }

  Floats Multiply() {
    const Index widths[] = {4, 5, 6, 8}, bits = widths[Below(4)];
    const Index block = std::max<Index>(Index{16} << Below(5), bits == 5 ? 32 : 16);
    const bool large = Below(12) == 0;  // enough for several slabs, and for several batches of rows
    const Index blocks = 1 + Below(large ? 1100 / block : 3), rows = 1 + Below(large ? 200 : 35);
    const Index columns = block * blocks, terms = 1 + Below(2), stride = kPanelRows + Below(3);
    // The largest codes times the largest activations are what would overflow a 16-bit sum.
    const bool extreme = Below(4) == 0;
    std::vector<uint8_t> data = Bytes(blocks * (kPanelRows * block * bits / 8 + kPanelScaleBytes), 256);
    if (extreme) std::fill(data.begin(), data.end(), Below(2) == 0 ? 0xFF : 0x00);
    const std::vector<uint8_t> zeros = Bytes(blocks * kPanelRows, Index{1} << bits);
    const Floats row_scales = Normal(kPanelRows), bias = Normal(kPanelRows);
    const Panel panel{.row_scales = row_scales.data(),
                      .zeros = Below(2) == 0 ? zeros.data() : nullptr,
                      .blocks = data.data(),
                      .bias = Below(2) == 0 ? bias.data() : nullptr,
                      .columns = columns,
                      .block = block,
                      .bits = bits};
    Floats x = Normal(rows * terms * columns), out(rows * stride);
    if (extreme) std::fill(x.begin(), x.end(), x[0]);
    std::vector<int8_t> codes(x.size());
    std::vector<BlockSummary> summaries(rows * terms * blocks);
    kScalar.quantize(x.data(), rows * terms * columns, block, codes.data(), summaries.data());
    kernels_.multiply(panel, {codes.data(), summaries.data(), terms}, rows, out.data(), stride);
    return out;
  }

  Floats MultiplyTile() {
    const Index rows = 1 + Below(19), depth = 1 + Below(40), width = kWidestLanes * (1 + Below(11));
    const Index a_stride = depth + Below(3), c_stride = width + Below(3);
    const Floats a = Normal(rows * a_stride), floats = Normal(depth * width);
    std::vector<uint16_t> halves(floats.size());
    kScalar.to_halves(floats.data(), depth * width, halves.data());
    const std::vector<uint8_t> bytes = Bytes(depth * width, 256);
    const void* sources[] = {floats.data(), halves.data(), bytes.data()};
    const Index element = Below(3);
    Floats c = Normal(rows * c_stride);
    kernels_.multiply_tile({.a = a.data(),
                            .b = sources[element],
                            .c = c.data(),
                            .a_stride = a_stride,
                            .c_stride = c_stride,
                            .rows = rows,
                            .depth = depth,
                            .width = width,
                            .element = static_cast<Element>(element),
                            .add = Below(2) == 0,
                            .next_b = sources[element]});
    return c;
  }

  Floats Reduce() {
    const Index count = Length();
    Floats x = Normal(count);
    const float dot = kernels_.dot(x.data(), x.data(), count);
    if (Below(4) == 0) x[Below(count)] = Below(2) == 0 ? NAN : -INFINITY;
    return {dot, kernels_.max(x.data(), count)};
  }

  Floats Exponentiate() {
    const Index count = Length();
    Floats x = Normal(count, static_cast<float>(1 + Below(40)));
    x[Below(count)] = -INFINITY;
    const Exponentials result = kernels_.exponentiate(x.data(), count);
    x.insert(x.end(), {result.sum, std::tanh(result.max)});
    return x;
  }

  Floats Gate() {
    const Index rows = 1 + Below(5), stride = kGatedRows + Below(3);
    const Floats pairs = Normal(rows * kPanelRows, static_cast<float>(1 + Below(80)));
    Floats out(rows * stride);
    kernels_.gate(pairs.data(), rows, out.data(), stride);
    return out;
  }

  Floats ToHalves() {
    const Index count = Length();
    const Floats x = Normal(count, std::exp2(static_cast<float>(Below(44) - 26)));
    std::vector<uint16_t> halves(count);
    kernels_.to_halves(x.data(), count, halves.data());
    return {halves.begin(), halves.end()};
  }

  Floats RescaleQuery() {
    const Index count = Length();
    const Floats x = Normal(count), values = Normal(2 * count);
    std::vector<uint16_t> grid(2 * count);
    std::transform(values.begin(), values.end(), grid.begin(), ToBfloat16);
    Floats out(count + 1);
    out[count] = kernels_.rescale_query(x.data(), grid.data(), grid.data() + count, count, out.data());
    return out;
  }

  Floats StepDelta() {
    const Index tokens = 1 + Below(4), depth = 1 + Below(40), width = kWidestLanes * (1 + Below(2));
    const Floats from = Normal(depth * width), x = Normal(2 * tokens * (depth + 1));
    Floats out = Normal((depth + 2 * tokens) * width);
    kernels_.delta_step({.from = from.data(),
                         .to = out.data(),
                         .queries = x.data(),
                         .keys = &x[tokens * depth],
                         .values = &out[depth * width],
                         .kept = &x[2 * tokens * depth],
                         .strengths = &x[2 * tokens * depth + tokens],
                         .tokens = tokens,
                         .depth = depth,
                         .width = width,
                         .value_stride = 2 * width});
    return out;
  }

  Floats SigmoidGate() {
    const Index count = Length();
    Floats x = Normal(count);
    kernels_.sigmoid_gate(x.data(), Normal(count, static_cast<float>(1 + Below(80))).data(), count, x.data());
    return x;
  }

  Floats Elementwise() {
    const Index count = Length();
    Floats x = Normal(count);
    const Floats y = Normal(count);
    kernels_.blend(x.data(), y[0], y.data(), y[1], count, x.data());
    kernels_.scale(x.data(), y.data(), y[2], y[3], count, x.data());
    kernels_.rotate(y.data(), y.data() + count / 2, count / 2, x.data());
    return x;
  }

 private:
  Index Below(Index limit) { return static_cast<Index>(random_() % limit); }
  Index Length() { return kWidestLanes * (1 + Below(9)); }

  Floats Normal(Index count, float deviation = 1) {
    std::normal_distribution<float> normal(0, deviation);
    Floats values(count);
    for (float& value : values) value = normal(random_);
    return values;
  }

  std::vector<uint8_t> Bytes(Index count, Index limit) {
    std::vector<uint8_t> bytes(count);
    for (uint8_t& byte : bytes) byte = Below(limit);
    return bytes;
  }

  const Kernels& kernels_;
  std::mt19937 random_;
};

bool Agree(const Floats& actual, const Floats& expected, float tolerance) {
  float largest = 0;
  for (const float value : expected) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  return std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(), [&](float a, float b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) <= tolerance * largest;
  });
}

bool Check(const Kernels& kernels) {
  constexpr int kRounds = 400;
  const struct {
    const char* name;
    Floats (Cases::*run)();
    float tolerance;
  } checks[] = {{"quantize", &Cases::Quantize, 0},
                {"multiply", &Cases::Multiply, 0},
                {"multiply_tile", &Cases::MultiplyTile, 0},
                {"to_halves", &Cases::ToHalves, 0},
                {"elementwise", &Cases::Elementwise, 0},
                {"dot and max", &Cases::Reduce, kRounding},
                {"exponentiate", &Cases::Exponentiate, kRounding},
                {"gate", &Cases::Gate, kRounding},
                {"sigmoid_gate", &Cases::SigmoidGate, kRounding},
                {"delta_step", &Cases::StepDelta, 0},
                {"rescale_query", &Cases::RescaleQuery, kRounding}};
  for (const auto& check : checks) {
    Cases actual(kernels), expected(kScalar);
    for (int round = 0; round < kRounds; ++round) {
      if (Agree((actual.*check.run)(), (expected.*check.run)(), check.tolerance)) continue;
      std::printf("%s: %s differs from the scalar form in round %d\n", kernels.name, check.name, round);
      return false;
    }
  }
  std::printf("%s agrees with the scalar kernels\n", kernels.name);
  return true;
}

}  // namespace
}  // namespace qwen

// The arguments name sets that must be among those tested.
int main(int count, char** arguments) {
  std::vector<const qwen::Kernels*> sets = qwen::UsableKernels();
  sets.pop_back();
  for (int index = 1; index < count; ++index) {
    const auto is_named = [&](const qwen::Kernels* set) { return std::strcmp(set->name, arguments[index]) == 0; };
    if (std::any_of(sets.begin(), sets.end(), is_named)) continue;
    std::printf("%s cannot run here\n", arguments[index]);
    return 1;
  }
  return std::all_of(sets.begin(), sets.end(), [](const qwen::Kernels* set) { return qwen::Check(*set); }) ? 0 : 1;
}
