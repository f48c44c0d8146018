// Holds every instruction set that this processor or emulator has to the scalar kernels, on odd shapes.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/bfloat16.h"
#include "kernels/scale_code.h"
#include "kernels/select.h"

namespace qwen {
namespace {

using Floats = std::vector<float>;

constexpr float kRounding = 2e-6F;        // relative to the largest result, where the order of a sum may differ
constexpr float kWeightRounding = 5e-4F;  // attention's exponential is a quick one, and its weights are rounded
constexpr Index kCodeLimit = 3000;        // keeps a product of the longest heads here within 32 bits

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
    const int32_t heaviest = kernels_.quantize(x.data(), columns, block, codes.data(), summaries.data());
    Floats out(codes.begin(), codes.end());
    for (const BlockSummary& summary : summaries) {
      out.insert(out.end(), {summary.scale, static_cast<float>(summary.negated_sum)});
      out.insert(out.end(), std::begin(summary.negated_halves), std::end(summary.negated_halves));
    }
    out.push_back(static_cast<float>(heaviest));
    return out;
  }

  Floats Multiply() {
    const Index widths[] = {4, 5, 6, 8}, bits = widths[Below(4)];
    const Index block = std::max<Index>(Index{16} << Below(5), GroupColumns(bits));
    const bool large = Below(12) == 0;  // enough for several slabs, and for several batches of rows
    const Index blocks = 1 + Below(large ? 1100 / block : 3), rows = 1 + Below(large ? 200 : 35);
    const Index columns = block * blocks, terms = 1 + Below(2), stride = kPanelRows + Below(3);
    // The largest codes times the largest activations are what would overflow a 16-bit sum.
    const bool extreme = Below(4) == 0;
    const Index plane_bytes = columns / GroupColumns(bits) * kWordRowBytes + Below(2) * kCacheLine;
    std::vector<uint8_t> data = Bytes(GroupWords(bits) * plane_bytes, 256);
    const std::vector<uint8_t> scales = Bytes(2 * blocks * kPanelRows, 256);
    if (extreme) std::fill(data.begin(), data.end(), Below(2) == 0 ? 0xFF : 0x00);
    const std::vector<uint8_t> zeros = Bytes(blocks * kPanelRows, Index{1} << bits);
    const Floats row_scales = Normal(kPanelRows), bias = Normal(kPanelRows);
    const Panel panel{.words = data.data(),
                      .plane_bytes = plane_bytes,
                      .scales = reinterpret_cast<const int16_t*>(scales.data()),
                      .zeros = Below(2) == 0 ? zeros.data() : nullptr,
                      .row_scales = row_scales.data(),
                      .bias = Below(2) == 0 ? bias.data() : nullptr,
                      .columns = columns,
                      .block = block,
                      .bits = bits};
    Floats x = Normal(rows * terms * columns), out(rows * stride);
    if (extreme) {  // either all as large as can be, or on one side or the other of what lets a block be one run
      const float rest = Below(2) == 0 ? 1 : static_cast<float>(56 + Below(12)) / kLargestInt8;
      const float first = x[0];
      for (size_t i = 0; i < x.size(); ++i) x[i] = i % block == 0 ? first : first * rest;
    }
    std::vector<int8_t> codes(x.size());
    std::vector<BlockSummary> summaries(rows * terms * blocks);
    const int32_t heaviest = kScalar.quantize(x.data(), rows * terms * columns, block, codes.data(), summaries.data());
    kernels_.multiply(panel, {codes.data(), summaries.data(), terms, heaviest}, rows, out.data(), stride);
    return out;
  }

  Floats MultiplyFloats() {
    const auto form = static_cast<FloatForm>(Below(4));
    const bool large = Below(12) == 0;  // enough for several slabs, and for several batches of rows
    const Index steps = 1 + Below(large ? 100 : 10), rows = 1 + Below(large ? 150 : 27), stride = kPanelRows + Below(3);
    const Index plane_bytes = steps * LineBytes(form);
    const std::vector<uint16_t> lines = Halves(PlaneCount(form) * plane_bytes / 2);
    std::vector<uint8_t> high_bytes = Bytes(kHighBytes, 8);
    for (uint8_t& byte : high_bytes) byte += Below(2) == 0 ? 0x3A : 0xBA;
    std::vector<Correction> corrections;
    for (int32_t step = 0; step < steps; ++step) {
      while (Below(3) == 0) corrections.push_back({step, static_cast<uint8_t>(Below(128)), 0x43});
    }
    corrections.push_back({kNoStep, 0, 0});
    const Floats x = Normal((steps / kSlabSteps + 1) * rows * kSlabColumns), bias = Normal(kPanelRows);
    const FloatPanel panel{.lines = reinterpret_cast<const uint8_t*>(lines.data()),
                           .plane_bytes = plane_bytes,
                           .steps = steps,
                           .form = form,
                           .high_bytes = high_bytes.data(),
                           .corrections = corrections.data(),
                           .bias = Below(2) == 0 ? bias.data() : nullptr};
    Floats out(rows * stride);
    kernels_.multiply_floats(panel, {x.data(), rows * kSlabColumns}, rows, out.data(), stride);
    return out;
  }

  Floats IndexStep() {
    constexpr Index kLine = LineBytes(FloatForm::kIndexed);
    Floats weights = Normal(kStepColumns * kPanelRows);
    for (float& weight : weights) weight = FromBfloat16(ToBfloat16(weight));
    const float rare[] = {0, 1e-9F, 0x1p40F, 0.1F};
    if (Below(2) == 0) weights[Below(kStepColumns * kPanelRows)] = rare[Below(4)];
    uint8_t high_bytes[kHighBytes], lines[3 * kLine];
    for (Index index = 0; index < kHighBytes; ++index) high_bytes[index] = 0x40 - index / 2 + index % 2 * 0x80;
    const Indexing found = kernels_.index_step(weights.data(), high_bytes, lines, kLine);
    Floats out(lines, lines + sizeof lines);
    out.insert(out.end(), {static_cast<float>(found.is_exact), static_cast<float>(found.needs_corrections)});
    return out;
  }

  Floats MultiplyTile() {
    const Index rows = 1 + Below(19), depth = 1 + Below(40), width = kWidestLanes * (1 + Below(11));
    const Index a_stride = depth + Below(3), c_stride = width + Below(3);
    const Floats a = Normal(rows * a_stride), b = Normal(depth * width);
    Floats c = Normal(rows * c_stride);
    kernels_.multiply_tile(
        {a.data(), b.data(), c.data(), a_stride, c_stride, rows, depth, width, Below(2) == 0, b.data()});
    return c;
  }

  Floats Project() {
    const Index columns = Length();
    const Floats x = Normal(columns);
    Floats out(kRanksAtOnce, 0);
    const std::vector<uint16_t> factors = Halves(2 * kRanksAtOnce * columns);
    kernels_.project({factors.data(), Below(2) == 0}, x.data(), columns, out.data());
    out.push_back(kScalar.dot(x.data(), x.data(), columns));  // the size of what may cancel in those sums
    return out;
  }

  Floats Expand() {
    const Index rows = 1 + Below(19), depth = 1 + Below(40), stride = depth + Below(3);
    const Floats projections = Normal(rows * stride);
    const std::vector<uint16_t> factors = Halves(2 * depth * kGatedRows);  // any two are a float as well
    Floats out = Normal(rows * kPanelRows);
    kernels_.expand({projections.data(), {factors.data(), Below(2) == 0}, out.data(), rows, depth, stride, kPanelRows});
    return out;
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

  Floats Measure() {
    const Index count = Length();
    const Sizes sizes = kernels_.measure(Normal(count).data(), count);
    return {sizes.largest, std::sqrt(sizes.squares)};
  }

  Floats ToInt16() {
    const Index count = Length();
    const Floats x = Normal(count);
    std::vector<int16_t> codes(count);
    kernels_.to_int16(x.data(), kLargestInt16 / kScalar.measure(x.data(), count).largest, count, codes.data());
    return {codes.begin(), codes.end()};
  }

  Floats AttendInt16() {
    const Index size = Length();
    std::vector<int16_t> tiles = Integers<int16_t>(kSegmentPages * 2 * kPageTokens * size, kCodeLimit);
    const int32_t ordinary = ToScaleCode(1.0F / kCodeLimit);
    for (Index at = 0; at < kSegmentTokens; ++at) {
      int16_t* key = &tiles[at / kPageTokens * 2 * kPageTokens * size + at % kPageTokens * 2];
      for (const Index side : {0, 1}) {
        const Index scale = IsRare() ? kNanScale : ordinary + Below(16);
        for (Index bit = 0; bit < kScaleBits; ++bit) {
          int16_t& code = key[bit * 2 * kPageTokens + side];
          code = static_cast<int16_t>((code & ~1) | ((scale >> bit) & 1));
        }
      }
    }
    return Attend(kernels_.attend_int16, tiles, size);
  }

  Floats AttendInt8() {
    const Index size = Length(), codes = 2 * kPageTokens * size, bytes = codes + Index{sizeof(TileScales)} + 4 * size;
    std::vector<int8_t> tiles = Integers<int8_t>(kSegmentPages * bytes, INT8_MAX);
    for (Index page = 0; page < kSegmentPages; ++page) {
      Floats scales = Normal(2 * kPageTokens, 1 / kLargestInt8);
      for (float& scale : scales) scale = IsRare() ? NAN : std::abs(scale);
      const Floats grid = Normal(2 * size);
      std::memcpy(&tiles[page * bytes + codes], scales.data(), sizeof(TileScales));
      std::transform(grid.begin(), grid.end(),
                     reinterpret_cast<uint16_t*>(&tiles[page * bytes + codes + sizeof(TileScales)]), ToBfloat16);
    }
    return Attend(kernels_.attend_int8, tiles, size);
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

  bool IsRare() { return Below(8 * kSegmentTokens) == 0; }

  template <typename Integer>
  std::vector<Integer> Integers(Index count, Index limit) {
    std::vector<Integer> values(count);
    for (Integer& value : values) value = static_cast<Integer>(Below(2 * limit + 1) - limit);
    return values;
  }

  std::vector<uint16_t> Halves(Index count) {
    const Floats values = Normal(count);
    std::vector<uint16_t> halves(count);
    std::transform(values.begin(), values.end(), halves.begin(), ToBfloat16);
    return halves;
  }

  // A window slides over the segment, so that some queries see all of it, some a part and some nothing.
  template <typename Code>
  Floats Attend(decltype(Kernels::attend_int16) attend, const std::vector<Code>& tiles, Index size) {
    IntegerSegment segment{{kSegmentTokens, kSegmentTokens + kPageTokens * (1 + Below(kSegmentPages))}, size, {}, {}};
    for (Index page = 0; page < kSegmentPages; ++page) {
      segment.tiles.starts[segment.tiles.count++] =
          reinterpret_cast<const uint8_t*>(&tiles[page * tiles.size() / kSegmentPages]);
    }
    segment.next = segment.tiles;
    const Index count = 1 + Below(kBlockQueries + 4), end = kSegmentTokens - 8 + Below(kSegmentTokens + 64),
                window = 1 + Below(2 * kSegmentTokens);
    std::vector<Range> visible(count);
    for (Index q = 0; q < count; ++q) visible[q] = {std::max<Index>(end + q - window, 0), end + q};
    const Floats vectors = Normal(count * size, 0.2F), steps(count, 0.2F / kCodeLimit);
    const std::vector<int16_t> codes = Integers<int16_t>(count * size, kCodeLimit);
    Floats sums(count * size), out;
    std::vector<Exponentials> weights(count);
    attend(segment, {vectors.data(), codes.data(), steps.data(), visible.data(), count}, {sums.data(), weights.data()});
    for (Index q = 0; q < count; ++q) {
      if (weights[q].sum == 0) continue;
      for (Index i = 0; i < size; ++i) out.push_back(sums[q * size + i] / weights[q].sum);
      out.push_back(std::tanh((weights[q].max + std::log(weights[q].sum)) / 10));
    }
    return out;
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
                {"multiply_floats", &Cases::MultiplyFloats, 0},
                {"index_step", &Cases::IndexStep, 0},
                {"multiply_tile", &Cases::MultiplyTile, 0},
                {"project", &Cases::Project, kRounding},
                {"expand", &Cases::Expand, 0},
                {"to_int16", &Cases::ToInt16, 0},
                {"elementwise", &Cases::Elementwise, 0},
                {"dot and max", &Cases::Reduce, kRounding},
                {"exponentiate", &Cases::Exponentiate, kRounding},
                {"gate", &Cases::Gate, kRounding},
                {"sigmoid_gate", &Cases::SigmoidGate, kRounding},
                {"delta_step", &Cases::StepDelta, 0},
                {"measure", &Cases::Measure, kRounding},
                {"attend_int16", &Cases::AttendInt16, kWeightRounding},
                {"attend_int8", &Cases::AttendInt8, kWeightRounding}};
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
