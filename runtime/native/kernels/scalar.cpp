// Every kernel in its plainest form: the reference that the others are tested against.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/bfloat16.h"
#include "kernels/elementwise.h"
#include "kernels/float16.h"
#include "kernels/kernels.h"
#include "kernels/scale_code.h"

namespace qwen {
namespace {

void Hadamard(const float* x, Index columns, Index block, float* out) {
  const float scale = 1 / std::sqrt(static_cast<float>(block));
  for (Index i = 0; i < columns; ++i) out[i] = x[i] * scale;
  for (Index gap = 1; gap < block; gap *= 2) {
    for (Index i = 0; i < columns; ++i) {
      if ((i & gap) != 0) continue;
      const float first = out[i], second = out[i + gap];
      out[i] = first + second;
      out[i + gap] = first - second;
    }
  }
}

int32_t Quantize(const float* x, Index columns, Index block, int8_t* codes, BlockSummary* summaries) {
  int32_t heaviest = 0;
  for (Index start = 0; start < columns; start += block) {
    float largest = 0;
    for (Index i = start; i < start + block; ++i) {
      if (std::isnan(x[i]) || std::abs(x[i]) > largest) largest = std::abs(x[i]);
    }
    const float inverse = kLargestInt8 / std::max(largest, kSmallestRange);
    int32_t sums[2] = {}, sizes[2] = {};
    for (Index i = start; i < start + block; ++i) {
      codes[i] = static_cast<int8_t>(std::isfinite(largest) ? std::lrint(x[i] * inverse) : 0);
      sums[i / 2 % 2] -= codes[i];
      sizes[i / 2 % 2] += std::abs(codes[i]);
    }
    summaries[start / block] = {
        largest / kLargestInt8, sums[0] + sums[1], {static_cast<int16_t>(sums[0]), static_cast<int16_t>(sums[1])}};
    heaviest = std::max({heaviest, sizes[0], sizes[1]});
  }
  return heaviest;
}

int CodeAt(const Panel& panel, Index lane, Index column) {
  const Index group = column / GroupColumns(panel.bits), four = column % GroupColumns(panel.bits) / kWordBytes;
  const auto byte_of = [&](Index word) {
    return panel.words[word * panel.plane_bytes + group * kWordRowBytes + lane * kWordBytes + column % kWordBytes];
  };
  if (panel.bits == 8) return byte_of(four);
  if (panel.bits == 4) return (byte_of(four / 2) >> (four % 2 * 4)) & 0x0F;
  const Index extra = panel.bits - 4;
  const int high = (byte_of(0) >> (four * extra)) & ((1 << extra) - 1);
  return high << 4 | ((byte_of(1 + four / 2) >> (four % 2 * 4)) & 0x0F);
}

float MultiplyOne(const Panel& panel, const Activations& activations, Index row, Index lane) {
  const Index blocks = panel.columns / panel.block;
  float total = 0;
  for (Index term = row * activations.terms; term < (row + 1) * activations.terms; ++term) {
    const int8_t* codes = activations.codes + term * panel.columns;
    for (Index block = 0; block < blocks; ++block) {
      const int zero = panel.zeros != nullptr ? panel.zeros[block * kPanelRows + lane] : 1 << (panel.bits - 1);
      int32_t sum = 0;
      for (Index i = block * panel.block; i < (block + 1) * panel.block; ++i)
        sum += (CodeAt(panel, lane, i) - zero) * codes[i];
      const float scale = panel.scales[block * kPanelRows + lane];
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

float WeightAt(const FloatPanel& panel, Index lane, Index column) {
  const Index step = column / kStepColumns, line_bytes = LineBytes(panel.form);
  const auto line = [&](Index plane) { return panel.lines + plane * panel.plane_bytes + step * line_bytes; };
  if (panel.form != FloatForm::kIndexed) {
    const uint8_t* values = line(column % kStepColumns);
    if (panel.form == FloatForm::kFloat32) return reinterpret_cast<const float*>(values)[lane];
    const uint16_t half = reinterpret_cast<const uint16_t*>(values)[lane];
    return panel.form == FloatForm::kFloat16 ? FromFloat16(half) : FromBfloat16(half);
  }
  const Index place = IndexedPlace(lane, column % kStepColumns), plane = place / line_bytes, at = place % line_bytes;
  uint8_t high_byte = panel.high_bytes[line(2)[at] >> (4 * plane) & 0x0F];
  for (const Correction* each = panel.corrections; each->step != kNoStep; ++each) {
    if (each->step == step && each->place == place) high_byte = each->high_byte;
  }
  return FromBfloat16(high_byte << 8 | line(plane)[at]);
}

void MultiplyFloats(const FloatPanel& panel, const FloatRows& x, Index rows, float* out, Index out_stride) {
  const Index columns = panel.steps * kStepColumns;
  for (Index lane = 0; lane < kPanelRows; ++lane) {
    for (Index row = 0; row < rows; ++row) out[row * out_stride + lane] = 0;
    for (Index first = 0; first < columns; first += kSlabColumns) {
      const Index count = std::min(kSlabColumns, columns - first);
      float weights[kSlabColumns];
      for (Index i = 0; i < count; ++i) weights[i] = WeightAt(panel, lane, first + i);
      for (Index row = 0; row < rows; ++row) {
        const float* inputs = x.values + first / kSlabColumns * x.slab_stride + row * kSlabColumns;
        float sum = 0;
        for (Index i = 0; i < count; ++i) sum = std::fma(inputs[i], weights[i], sum);
        out[row * out_stride + lane] += sum;
      }
    }
    for (Index row = 0; row < rows; ++row) out[row * out_stride + lane] += panel.bias != nullptr ? panel.bias[lane] : 0;
  }
}

Indexing IndexStep(const float* weights, const uint8_t* high_bytes, uint8_t* lines, Index plane_bytes) {
  constexpr Index kLine = LineBytes(FloatForm::kIndexed);
  Indexing found{.is_exact = true, .needs_corrections = false};
  std::fill_n(lines + 2 * plane_bytes, kLine, 0);
  for (Index at = 0; at < kStepColumns * kPanelRows; ++at) {
    const uint16_t half = ToBfloat16(weights[at]);
    const Index place = IndexedPlace(at % kPanelRows, at / kPanelRows), plane = place / kLine;
    const Index index = std::find(high_bytes, high_bytes + kHighBytes, half >> 8) - high_bytes;
    lines[plane * plane_bytes + place % kLine] = static_cast<uint8_t>(half);
    lines[2 * plane_bytes + place % kLine] |= index % kHighBytes << (4 * plane);
    found.is_exact &= FromBfloat16(half) == weights[at];
    found.needs_corrections |= index == kHighBytes;
  }
  return found;
}

void MultiplyTile(const TileProduct& p) {
  for (Index row = 0; row < p.rows; ++row) {
    for (Index column = 0; column < p.width; ++column) {
      float& sum = p.c[row * p.c_stride + column];
      if (!p.add) sum = 0;
      for (Index k = 0; k < p.depth; ++k) sum = std::fma(p.a[row * p.a_stride + k], p.b[k * p.width + column], sum);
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

Sizes Measure(const float* x, Index count) {
  float largest = 0;
  for (Index i = 0; i < count; ++i) largest = std::max(largest, std::abs(x[i]));
  return {largest, Dot(x, x, count)};
}

void ToInt16(const float* x, float factor, Index count, int16_t* out) {
  for (Index i = 0; i < count; ++i) out[i] = static_cast<int16_t>(std::lrint(double{x[i]} * factor));
}

struct Scored {
  float score, value_scale;
};

template <typename Code>
float TimesKey(const int16_t* query, const Code* keys, Index slot, Index size) {
  int64_t sum = 0;
  for (Index i = 0; i < size; ++i) sum += int64_t{query[i]} * keys[(i / 2 * kPageTokens + slot) * 2 + i % 2];
  return static_cast<float>(sum);
}

Scored Score(const Queries& queries, Index q, const int16_t* tile, Index slot, Index size) {
  int32_t scales[2] = {};
  for (int i = 0; i < 2 * kScaleBits; ++i)
    scales[i % 2] |= (tile[(i / 2 * kPageTokens + slot) * 2 + i % 2] & 1) << (i / 2);
  const float product = TimesKey(queries.codes + q * size, tile, slot, size);
  return {product * FromScaleCode(scales[0]) * queries.steps[q], FromScaleCode(scales[1])};
}

Scored Score(const Queries& queries, Index q, const int8_t* tile, Index slot, Index size) {
  const auto* scales = reinterpret_cast<const TileScales*>(tile + 2 * kPageTokens * size);
  const auto *centres = reinterpret_cast<const uint16_t*>(scales + 1), *spreads = centres + size;
  float spread[kLargestHead], offset = 0;
  for (Index i = 0; i < size; ++i) {
    spread[i] = queries.vectors[q * size + i] * FromBfloat16(spreads[i]);
    offset += queries.vectors[q * size + i] * FromBfloat16(centres[i]);
  }
  const float largest = std::max(Measure(spread, size).largest, kSmallestRange);
  int16_t codes[kLargestHead];
  ToInt16(spread, kLargestInt16 / largest, size, codes);
  return {TimesKey(codes, tile, slot, size) * scales->keys[slot] * (largest / kLargestInt16) + offset,
          scales->values[slot]};
}

template <typename Code>
void AttendInIntegers(const IntegerSegment& segment, const Queries& queries, const Partials& out) {
  const Index size = segment.head_dim, base = segment.positions.begin;
  const auto tile_at = [&](Index at) { return reinterpret_cast<const Code*>(segment.tiles.starts[at / kPageTokens]); };
  for (Index q = 0; q < queries.count; ++q) {
    const Range seen{std::max(queries.visible[q].begin, base) - base,
                     std::min(queries.visible[q].end, segment.positions.end) - base};
    Scored scored[kSegmentTokens];
    float weights[kSegmentTokens] = {}, max = -INFINITY, sum = 0, total = 0, largest = 0;
    for (Index at = seen.begin; at < seen.end; ++at) {
      scored[at] = Score(queries, q, tile_at(at), at % kPageTokens, size);
      max = std::max(max, scored[at].score);
    }
    for (Index at = seen.begin; at < seen.end; ++at) {
      const float exponential = std::exp(scored[at].score - max);
      weights[at] = exponential * scored[at].value_scale;
      sum += exponential;
      total += weights[at];
      largest = std::max(largest, weights[at]);
    }
    const float step = std::max({total / kWeightsTotal, largest / kLargestInt16, kSmallestRange});
    int16_t codes[kSegmentTokens];
    ToInt16(weights, 1 / step, kSegmentTokens, codes);
    for (Index channel = 0; channel < size; ++channel) {
      int64_t mixed = 0;
      for (Index at = seen.begin; at < seen.end; ++at) {
        const Code* values = tile_at(at) + kPageTokens * size;
        mixed += int64_t{codes[at]} * values[(at % kPagePairs * size + channel) * 2 + at / kPagePairs % 2];
      }
      out.sums[q * size + channel] = static_cast<float>(mixed) * step;
    }
    out.weights[q] = {max, sum};
  }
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

float FactorAt(Factors factors, Index index) {
  const void* value = factors.From(index).values;
  return factors.are_floats ? *static_cast<const float*>(value) : FromBfloat16(*static_cast<const uint16_t*>(value));
}

void Project(Factors factors, const float* x, Index columns, float* out) {
  for (Index rank = 0; rank < kRanksAtOnce; ++rank) {
    out[rank] = 0;
    for (Index i = 0; i < columns; ++i) out[rank] = std::fma(FactorAt(factors, rank * columns + i), x[i], out[rank]);
  }
}

void Expand(const Expansion& e) {
  for (Index row = 0; row < e.rows; ++row) {
    for (Index i = 0; i < kGatedRows; ++i) {
      float& sum = e.out[row * e.out_stride + i];
      for (Index k = 0; k < e.depth; ++k)
        sum = std::fma(e.projections[row * e.stride + k], FactorAt(e.factors, k * kGatedRows + i), sum);
    }
  }
}

}  // namespace

const Kernels kScalar = {.name = "scalar",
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
