// One layer's attention over ragged spans: the Q/K norms, RoPE, the cache write, and causal grouped-query attention.
#pragma once

#include <algorithm>
#include <vector>

#include "core/cache.h"
#include "core/memory.h"
#include "core/norm.h"
#include "core/spans.h"

namespace qwen {

struct AttentionSpec {
  Index heads, kv_heads, head_dim, layer, layers;
  bool gated;            // each row of Q, K and V goes on with a gate for each output
  Index window;          // 0 for none
  Index q_norm, k_norm;  // offsets, or kAbsent
  float epsilon;
  std::vector<float> frequencies;  // one for each pair of the channels that RoPE turns, which are a head's first
  Element element;
  Index unmasked = 0;  // if not 0, every token sees this many, before it and after

  [[nodiscard]] Index pairs() const { return static_cast<Index>(frequencies.size()); }
  [[nodiscard]] Index group() const { return heads / kv_heads; }
  [[nodiscard]] Index input_width() const { return ((gated ? 2 : 1) * heads + 2 * kv_heads) * head_dim; }
  [[nodiscard]] Index output_width() const { return heads * head_dim; }
  [[nodiscard]] Range Visible(Index position) const {
    if (unmasked > 0) return {0, unmasked};
    return {window > 0 ? std::max<Index>(position + 1 - window, 0) : 0, position + 1};
  }
};

struct AttentionInputs {
  const float *qkv, *cos, *sin;  // a row for each token
  Spans spans;
  const int32_t* page_table;
  Index page_table_size;
  uint8_t* pool;
  Index pages, page_bytes;
};

class Attention {
 public:
  explicit Attention(AttentionSpec spec);

  void Load(const WeightFile& file);
  void Run(const Machine& machine, const AttentionInputs& inputs, float* out) const;

  [[nodiscard]] const AttentionSpec& spec() const { return spec_; }

 private:
  class Pass;

  void Check(const AttentionInputs& inputs) const;

  AttentionSpec spec_;
  Norm q_norm_, k_norm_;
  TileWriter writer_;
};

}  // namespace qwen
