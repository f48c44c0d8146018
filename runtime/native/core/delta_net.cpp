#include "core/delta_net.h"

#include <algorithm>
#include <cmath>

namespace qwen {
namespace {

constexpr Index kLargestCount = 1024, kLongestKernel = 16;
constexpr Index kTailHeader = kWidestLanes;
constexpr float kUnitEpsilon = 1e-6F;
constexpr float kLinearSoftplus = 20;  // from here on, softplus(x) is x
constexpr float kLeastKept = 1e-18F;   // less would lead to denormal numbers, which are slow
// A head's part of the next token is many pages away, where the processor does not look for it.
constexpr Index kTokensAhead = 6;

bool IsCount(Index count) { return count >= 1 && count <= kLargestCount; }

void ScaleToLength(const Kernels& kernels, float length, Index size, float* x) {
  kernels.blend(x, length / std::sqrt(kernels.dot(x, x, size) + kUnitEpsilon), x, 0, size, x);
}

}  // namespace

// One span's share of the tensors.
struct DeltaNet::Piece {
  Tail tail;  // its first tokens, which give no output
  const float* mixed;
  Index tokens;
  Index settled;  // those that the state takes in
  const float* from;
  float *to, *out;
};

DeltaNet::DeltaNet(const DeltaNetSpec& spec) : spec_(spec) {
  Require(IsCount(spec.key_heads) && IsCount(spec.value_heads) && spec.value_heads % spec.key_heads == 0,
          "the {} key heads must divide the {} value heads, of which there may be {}", spec.key_heads, spec.value_heads,
          kLargestCount);
  for (const Index size : {spec.key_dim, spec.value_dim}) {
    Require(IsCount(size) && size % kWidestLanes == 0, "a head's size must be a multiple of 16, up to {}, not {}",
            kLargestCount, size);
  }
  Require(spec.kernel >= 2 && spec.kernel <= kLongestKernel, "the convolution takes 2 to {} tokens, not {}",
          kLongestKernel, spec.kernel);
  Require(IsCount(spec.layers) && spec.layer >= 0 && spec.layer < spec.layers, "layer {} of {} is out of range",
          spec.layer, spec.layers);
  Require(std::min({spec.conv, spec.decay_rate, spec.step_bias, spec.gain}) >= 0,
          "a weight is missing: the offsets are conv {}, decay_rate {}, step_bias {} and gain {}", spec.conv,
          spec.decay_rate, spec.step_bias, spec.gain);
}

void DeltaNet::Load(const WeightFile& file) {
  taps_ = file.TransposedFloats(spec_.conv, spec_.channels(), spec_.kernel);
  decay_rates_ = file.Floats(spec_.decay_rate, spec_.value_heads);
  step_biases_ = file.Floats(spec_.step_bias, spec_.value_heads);
  norm_ = {file.Floats(spec_.gain, spec_.value_dim), spec_.epsilon};
}

void DeltaNet::Run(const Machine& machine, const DeltaNetInputs& inputs, float* out) const {
  Check(inputs);
  const auto state = [&](int32_t number) {
    return inputs.pool + number * inputs.state_floats + spec_.layer * spec_.layer_floats();
  };
  std::vector<Piece> pieces;
  const int32_t* numbers = inputs.state_table;
  Index token = 0;
  for (const Span& span : inputs.spans) {
    const Tail read = TailOf(inputs, numbers[0]), left = TailOf(inputs, numbers[1]);
    Require(left.tokens < span.count, "a span of {} tokens cannot leave {} in a tail", span.count, left.tokens);
    const float* mixed = inputs.mixed + token * spec_.input_width();
    std::copy_n(mixed + (span.count - left.tokens) * spec_.input_width(), left.tokens * spec_.input_width(),
                left.inputs);
    pieces.push_back({.tail = read,
                      .mixed = mixed,
                      .tokens = read.tokens + span.count,
                      .settled = read.tokens + span.count - left.tokens,
                      .from = state(numbers[0]),
                      .to = state(numbers[1]),
                      .out = out + token * spec_.values()});
    token += span.count;
    numbers += 2;
  }
  machine.run(static_cast<Index>(pieces.size()) * spec_.key_heads,
              [&](Index task) { RunKeyHead(machine.kernels, pieces[task / spec_.key_heads], task % spec_.key_heads); });
}

void DeltaNet::Check(const DeltaNetInputs& inputs) const {
  const Index floats = spec_.layers * spec_.layer_floats();
  const Index tail = kTailHeader + TailRoom(inputs) * spec_.layers * spec_.input_width();
  Require(inputs.state_floats == floats + (TailRoom(inputs) > 0 ? tail : 0),
          "the states have the wrong size for this model: {} floats, not {}", inputs.state_floats, floats);
  const int32_t *begin = inputs.state_table, *end = begin + 2 * inputs.spans.size();
  for (const int32_t* number = begin; number < end; ++number) {
    Require(*number >= 0 && *number < inputs.states, "state {} is outside the pool, which has {}", *number,
            inputs.states);
  }
  for (const int32_t* pair = begin; pair < end; pair += 2) {
    Require(std::count(begin, end, pair[1]) == 1, "state {} is written, and also used elsewhere in the step", pair[1]);
  }
}

Index DeltaNet::TailRoom(const DeltaNetInputs& inputs) const {
  const Index spare = inputs.state_floats - spec_.layers * spec_.layer_floats() - kTailHeader;
  return std::max<Index>(spare, 0) / (spec_.layers * spec_.input_width());
}

DeltaNet::Tail DeltaNet::TailOf(const DeltaNetInputs& inputs, int32_t state) const {
  const Index room = TailRoom(inputs);
  if (room == 0) return {nullptr, 0};
  float* tail = inputs.pool + state * inputs.state_floats + spec_.layers * spec_.layer_floats();
  Require(*tail >= 0 && *tail <= static_cast<float>(room), "the tail of state {} counts more than its {} tokens", state,
          room);
  return {tail + kTailHeader + spec_.layer * room * spec_.input_width(), static_cast<Index>(*tail)};
}

// Tokens before the piece's first come from the state.
const float* DeltaNet::InputAt(const Piece& piece, Index token) const {
  if (token < 0) return piece.from + (token + spec_.kernel - 1) * spec_.channels();
  if (token < piece.tail.tokens) return piece.tail.inputs + token * spec_.input_width();
  return piece.mixed + (token - piece.tail.tokens) * spec_.input_width();
}

// Gives [tokens][count] for the channels from `first` on, and writes their part of the next state.
void DeltaNet::Convolve(const Kernels& kernels, const Piece& piece, Index first, Index count, float* out) const {
  alignas(kCacheLine) float term[kLargestCount];
  const Index history = spec_.kernel - 1;
  for (Index token = 0; token < piece.tokens; ++token, out += count) {
    if (token + kTokensAhead < piece.tokens) Prefetch(InputAt(piece, token + kTokensAhead) + first, count);
    for (Index tap = 0; tap <= history; ++tap) {
      const float* taps = &taps_[tap * spec_.channels() + first];
      kernels.scale(InputAt(piece, token + tap - history) + first, taps, 1, 0, count, tap == 0 ? out : term);
      if (tap > 0) kernels.blend(out, 1, term, 1, count, out);
    }
    kernels.sigmoid_gate(out, out, count, out);
  }
  for (Index row = 0; row < history; ++row) {
    std::copy_n(InputAt(piece, piece.settled - history + row) + first, count,
                piece.to + row * spec_.channels() + first);
  }
}

void DeltaNet::RunKeyHead(const Kernels& kernels, const Piece& piece, Index key_head) const {
  thread_local Scratch<float> space;
  const Index size = spec_.key_dim, group = spec_.value_heads / spec_.key_heads;
  float *q = space.Take(2 * piece.tokens * size), *k = q + piece.tokens * size;
  Convolve(kernels, piece, key_head * size, size, q);
  Convolve(kernels, piece, spec_.keys() + key_head * size, size, k);
  for (Index token = 0; token < piece.tokens; ++token) {
    ScaleToLength(kernels, 1 / std::sqrt(static_cast<float>(size)), size, q + token * size);
    ScaleToLength(kernels, 1, size, k + token * size);
  }
  for (Index head = key_head * group; head < (key_head + 1) * group; ++head) RunValueHead(kernels, piece, head, q, k);
}

void DeltaNet::RunValueHead(const Kernels& kernels, const Piece& piece, Index head, const float* q,
                            const float* k) const {
  thread_local Scratch<float> space;
  const Index depth = spec_.key_dim, size = spec_.value_dim,
              strip = size % (2 * kWidestLanes) == 0 ? 2 * kWidestLanes : kWidestLanes;
  float* passing = space.Take(depth * strip + piece.tokens * (size + 2));  // the state after the settled tokens
  float *v = passing + depth * strip, *kept = v + piece.tokens * size, *strengths = kept + piece.tokens;
  Convolve(kernels, piece, 2 * spec_.keys() + head * size, size, v);
  for (Index token = 0; token < piece.tokens; ++token) {
    const float* own = InputAt(piece, token) + spec_.channels() + spec_.values() + head;
    const float step = own[spec_.value_heads] + step_biases_[head];
    const float share = std::exp(decay_rates_[head] * (step > kLinearSoftplus ? step : std::log1p(std::exp(step))));
    kept[token] = share < kLeastKept ? 0 : share;
    strengths[token] = 1 / (1 + std::exp(-own[0]));
  }
  for (Index column = 0; column < size; column += strip) {
    const Index at = spec_.history_floats() + (head * size + column) * depth;
    const auto step = [&](const float* from, float* to, Range tokens) {
      kernels.delta_step({.from = from,
                          .to = to,
                          .queries = q + tokens.begin * depth,
                          .keys = k + tokens.begin * depth,
                          .values = v + tokens.begin * size + column,
                          .kept = kept + tokens.begin,
                          .strengths = strengths + tokens.begin,
                          .tokens = tokens.end - tokens.begin,
                          .depth = depth,
                          .width = strip,
                          .value_stride = size});
    };
    step(piece.from + at, piece.to + at, {0, piece.settled});
    if (piece.settled < piece.tokens) step(piece.to + at, passing, {piece.settled, piece.tokens});
  }
  v += piece.tail.tokens * size;
  for (Index token = piece.tail.tokens; token < piece.tokens; ++token, v += size) {
    const float* gates = InputAt(piece, token) + spec_.channels() + head * size;
    float* out = piece.out + (token - piece.tail.tokens) * spec_.values() + head * size;
    if (token + kTokensAhead < piece.tokens) {
      Prefetch(gates + kTokensAhead * spec_.input_width(), size);
      Prefetch(out + kTokensAhead * spec_.values(), size);
    }
    norm_.Apply(kernels, v, v);
    kernels.scale(v, gates, 1, 0, size, v);
    kernels.sigmoid_gate(v, gates, size, out);
  }
}

}  // namespace qwen
