// One gated DeltaNet layer over ragged spans: the convolution, the delta rule, and the output's norm and gate.
//
// The host owns the states, as float[states][floats]. Each span reads one and writes another.
//
//   state   for each layer:  latest inputs [kernel - 1][channels]  |  [value_heads][strips][key_dim][strip]
//   input   q  |  k  |  v  |  gate  |  strengths [value_heads]  |  steps [value_heads]
//
// A state cannot be cut back, so one that has to take guesses may be followed by a tail, of tokens that it has yet to
// take in. A span first takes in the tail that it reads, and leaves as many of its own last tokens in the tail that it
// writes as that one's count says. The host sets the count beforehand, and lowers it to drop wrong guesses.
//
//   tail    the count, padded to 16 floats  |  for each layer:  inputs [room][input]
//
// A strip is 32 of a head's value channels, or 16. It stays in the first cache while a span's tokens pass.
#pragma once

#include <vector>

#include "core/memory.h"
#include "core/norm.h"
#include "core/spans.h"

namespace qwen {

struct DeltaNetSpec {
  Index key_heads, value_heads, key_dim, value_dim, kernel, layer, layers;
  Index conv, decay_rate, step_bias, gain;  // offsets
  float epsilon;

  [[nodiscard]] Index keys() const { return key_heads * key_dim; }
  [[nodiscard]] Index values() const { return value_heads * value_dim; }
  [[nodiscard]] Index channels() const { return 2 * keys() + values(); }
  [[nodiscard]] Index input_width() const { return channels() + values() + 2 * value_heads; }
  [[nodiscard]] Index history_floats() const { return (kernel - 1) * channels(); }
  [[nodiscard]] Index layer_floats() const { return history_floats() + key_dim * values(); }
};

struct DeltaNetInputs {
  const float* mixed;  // a row for each token
  Spans spans;
  const int32_t* state_table;  // for each span: the state to read, and the one to write
  float* pool;
  Index states, state_floats;
};

class DeltaNet {
 public:
  explicit DeltaNet(const DeltaNetSpec& spec);

  void Load(const WeightFile& file);
  void Run(const Machine& machine, const DeltaNetInputs& inputs, float* out) const;

  [[nodiscard]] const DeltaNetSpec& spec() const { return spec_; }

 private:
  struct Piece;
  struct Tail {
    float* inputs;
    Index tokens;
  };

  void Check(const DeltaNetInputs& inputs) const;
  [[nodiscard]] Index TailRoom(const DeltaNetInputs& inputs) const;
  [[nodiscard]] Tail TailOf(const DeltaNetInputs& inputs, int32_t state) const;
  [[nodiscard]] const float* InputAt(const Piece& piece, Index token) const;
  void Convolve(const Kernels& kernels, const Piece& piece, Index first, Index count, float* out) const;
  void RunKeyHead(const Kernels& kernels, const Piece& piece, Index key_head) const;
  void RunValueHead(const Kernels& kernels, const Piece& piece, Index head, const float* q, const float* k) const;

  DeltaNetSpec spec_;
  std::vector<float> taps_;  // [kernel][channels]
  std::vector<float> decay_rates_, step_biases_;
  Norm norm_;
};

}  // namespace qwen
