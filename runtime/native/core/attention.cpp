#include "core/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "core/attention_plan.h"
#include "core/segment.h"

namespace qwen {
namespace {

constexpr Index kMostHeads = 1024, kMostLayers = 1024;

class PartialSpace {
 public:
  Partials Take(Index queries, Index head_dim) { return {sums_.Take(queries * head_dim), weights_.Take(queries)}; }

 private:
  Scratch<float> sums_;
  Scratch<Exponentials> weights_;
};

// A query and a key lose least in 16 bits when their channels are of one size. So where the gains of a pair of channels
// differ between the two norms, they meet halfway. Their products stay as they were, and RoPE turns the pair as one.
void BalanceGains(const AttentionSpec& spec, std::vector<float>& q_gains, std::vector<float>& k_gains) {
  for (Index pair = 0; pair < spec.head_dim / 2; ++pair) {
    const auto channels = ChannelsOf(pair, spec.pairs());
    const float factor = std::sqrt(PairGain(k_gains, channels)) / std::sqrt(PairGain(q_gains, channels));
    for (const Index channel : channels) {
      q_gains[channel] *= factor;
      k_gains[channel] /= factor;
    }
  }
}

}  // namespace

// One call's work.
class Attention::Pass {
 public:
  Pass(const Attention& layer, const Machine& machine, const AttentionInputs& inputs, float* out)
      : layer_(layer),
        spec_(layer.spec_),
        machine_(machine),
        kernels_(machine.kernels),
        in_(inputs),
        out_(out),
        size_(spec_.head_dim) {}

  void Run() const {
    const AttentionPlan plan(spec_, in_);
    WriteAll(plan.writes);
    WriteAll(plan.late_writes);
    PartialSpace total_space, result_space;
    const Partials totals = total_space.Take(plan.total_rows, size_);
    for (const Wave& wave : plan.waves) {
      const Partials results = result_space.Take(wave.rows, size_);
      std::vector<std::atomic<Index>> done(wave.parts.size());
      machine_.run(static_cast<Index>(wave.tasks.size()), [&](Index task) {
        const Wave::Piece& piece = wave.tasks[task];
        const Wave::Part& part = wave.parts[piece.part];
        if (!part.chunk->divided()) return RunWhole(*part.chunk);
        const Partials total = totals.From(part.chunk->total_row, size_);
        RunPiece(part, piece.segments, results, total);
        if (++done[piece.part] == part.tasks) MergePart(part, results, total);
      });
    }
  }

 private:
  void WriteAll(const std::vector<Tokens>& writes) const {
    if (writes.empty()) return;
    machine_.run(static_cast<Index>(writes.size()), [&](Index task) { Write(writes[task], writes[task].positions); });
  }

  void RunWhole(const Chunk& chunk) const {
    thread_local PartialSpace space;
    const Partials total = space.Take(chunk.queries, size_);
    AttendAndMerge(chunk, chunk.segments, total);
    Finish(chunk, total);
  }

  // A chunk's first piece starts its total. The others' results must wait their turn.
  void RunPiece(const Wave::Part& part, Range segments, const Partials& results, const Partials& total) const {
    const Chunk& chunk = *part.chunk;
    if (segments.begin == chunk.segments.begin) return AttendAndMerge(chunk, segments, total);
    const Queries queries = Prepare(chunk);
    for (Index segment = segments.begin; segment < segments.end; ++segment) {
      Attend(chunk, queries, segment, results.From(part.RowOf(segment), size_));
    }
  }

  void MergePart(const Wave::Part& part, const Partials& results, const Partials& total) const {
    const Chunk& chunk = *part.chunk;
    const Index first = std::max(part.segments.begin, chunk.segments.begin + chunk.task_segments);
    for (Index segment = first; segment < part.segments.end; ++segment) {
      Merge(kernels_, results.From(part.RowOf(segment), size_), chunk.queries, size_, total);
    }
    if (part.segments.end == chunk.segments.end) Finish(chunk, total);
  }

  void AttendAndMerge(const Chunk& chunk, Range segments, const Partials& total) const {
    thread_local PartialSpace space;
    const Partials next = space.Take(chunk.queries, size_);
    const Queries queries = Prepare(chunk);
    Attend(chunk, queries, segments.begin, total);
    for (Index segment = segments.begin + 1; segment < segments.end; ++segment) {
      Attend(chunk, queries, segment, next);
      Merge(kernels_, next, chunk.queries, size_, total);
    }
  }

  void Attend(const Chunk& chunk, const Queries& queries, Index segment, const Partials& out) const {
    if (chunk.writes) {
      Write(chunk,
            {std::max(chunk.positions.begin, StartOf(segment)), std::min(chunk.positions.end, StartOf(segment + 1))});
    }
    AttendSegment(kernels_, CacheOf(chunk), queries, segment, out);
  }

  void Write(const Tokens& tokens, Range positions) const {
    const HeadCache cache = CacheOf(tokens);
    alignas(kCacheLine) float key[kLargestHead];
    for (Index position = positions.begin; position < positions.end; ++position) {
      const Index token = tokens.first_token + position - tokens.positions.begin;
      NormAndTurn(layer_.k_norm_, token, spec_.heads + tokens.kv_head, key);
      const float* value = HeadOf(token, spec_.heads + spec_.kv_heads + tokens.kv_head);
      layer_.writer_.Write(kernels_, cache.TileAt(position), position % kPageTokens, key, value);
    }
  }

  // Token by token, and within a token head by head. Valid until this thread prepares another chunk.
  [[nodiscard]] Queries Prepare(const Chunk& chunk) const {
    thread_local Scratch<float> vector_space, step_space;
    thread_local Scratch<int16_t> code_space;
    thread_local Scratch<Range> range_space;
    const Index group = spec_.group(), count = chunk.queries;
    float *vectors = vector_space.Take(count * size_), *steps = step_space.Take(count);
    int16_t* codes = code_space.Take(count * size_);
    Range* visible = range_space.Take(count);
    for (Index query = 0; query < count; ++query) {
      NormAndTurn(layer_.q_norm_, chunk.first_token + query / group, chunk.kv_head * group + query % group,
                  vectors + query * size_);
      visible[query] = spec_.Visible(chunk.positions.begin + query / group);
    }
    kernels_.blend(vectors, 1 / std::sqrt(static_cast<float>(size_)), vectors, 0, count * size_, vectors);
    for (Index query = 0; spec_.element == Element::kHalf && query < count; ++query) {
      steps[query] = SmallestStep(kernels_.measure(vectors + query * size_, size_));
      kernels_.to_int16(vectors + query * size_, 1 / steps[query], size_, codes + query * size_);
    }
    return {vectors, codes, steps, visible, count};
  }

  void Finish(const Chunk& chunk, const Partials& total) const {
    const Index group = spec_.group();
    for (Index query = 0; query < chunk.queries; ++query) {
      const Index token = chunk.first_token + query / group, head = chunk.kv_head * group + query % group;
      const float* sums = total.sums + query * size_;
      float* out = out_ + (token * spec_.heads + head) * size_;
      kernels_.blend(sums, 1 / total.weights[query].sum, sums, 0, size_, out);
      if (spec_.gated) kernels_.sigmoid_gate(out, HeadOf(token, spec_.heads + 2 * spec_.kv_heads + head), size_, out);
    }
  }

  void NormAndTurn(const Norm& norm, Index token, Index head, float* out) const {
    if (norm.gains.empty()) {
      std::copy_n(HeadOf(token, head), size_, out);
    } else {
      norm.Apply(kernels_, HeadOf(token, head), out);
    }
    kernels_.rotate(in_.cos + token * spec_.pairs(), in_.sin + token * spec_.pairs(), spec_.pairs(), out);
  }

  [[nodiscard]] const float* HeadOf(Index token, Index head) const {
    return in_.qkv + token * spec_.input_width() + head * size_;
  }

  [[nodiscard]] HeadCache CacheOf(const Tokens& tokens) const {
    const Index offset = (spec_.layer * spec_.kv_heads + tokens.kv_head) * Tile::Bytes(size_, spec_.element);
    return {.first_tile = in_.pool + offset,
            .page_bytes = in_.page_bytes,
            .pages = in_.page_table + tokens.span->first_page,
            .length = tokens.span->end(),
            .head_dim = size_,
            .element = spec_.element};
  }

  const Attention& layer_;
  const AttentionSpec& spec_;
  const Machine& machine_;
  const Kernels& kernels_;
  const AttentionInputs& in_;
  float* out_;
  Index size_;  // of a head
};

Attention::Attention(AttentionSpec spec) : spec_(std::move(spec)) {
  Require(spec_.kv_heads >= 1 && spec_.heads >= 1 && spec_.heads <= kMostHeads && spec_.heads % spec_.kv_heads == 0,
          "the {} KV heads must divide the {} heads, of which there may be {}", spec_.kv_heads, spec_.heads,
          kMostHeads);
  Require(spec_.head_dim > 0 && spec_.head_dim <= kLargestHead && spec_.head_dim % kWidestLanes == 0,
          "a head's size must be a multiple of 16, up to {}, not {}", kLargestHead, spec_.head_dim);
  Require(spec_.layer >= 0 && spec_.layer < spec_.layers && spec_.layers <= kMostLayers,
          "layer {} of {} is out of range", spec_.layer, spec_.layers);
  Require(2 * spec_.pairs() <= spec_.head_dim, "RoPE turns {} channels, and a head has {}", 2 * spec_.pairs(),
          spec_.head_dim);
  Require(spec_.window >= 0, "the window is negative: {}", spec_.window);
}

void Attention::Load(const WeightFile& file) {
  q_norm_ = {file.Floats(spec_.q_norm, spec_.head_dim), spec_.epsilon};
  k_norm_ = {file.Floats(spec_.k_norm, spec_.head_dim), spec_.epsilon};
  if (spec_.element == Element::kHalf && !q_norm_.gains.empty() && !k_norm_.gains.empty()) {
    BalanceGains(spec_, q_norm_.gains, k_norm_.gains);
  }
  writer_ = TileWriter(spec_.element, spec_.head_dim, spec_.frequencies, k_norm_.gains);
}

void Attention::Run(const Machine& machine, const AttentionInputs& inputs, float* out) const {
  Check(inputs);
  Pass(*this, machine, inputs, out).Run();
}

void Attention::Check(const AttentionInputs& inputs) const {
  const Index page_bytes = spec_.layers * spec_.kv_heads * Tile::Bytes(spec_.head_dim, spec_.element);
  Require(inputs.page_bytes == page_bytes,
          "the cache's pages have the wrong size for this model and cache type: {} bytes, not {}", inputs.page_bytes,
          page_bytes);
  const auto excess = reinterpret_cast<uintptr_t>(inputs.pool) % alignof(float);
  Require(excess == 0, "the cache is not aligned: its address is {} past a multiple of {}", excess, alignof(float));
  for (const Span& span : inputs.spans) {
    const Index pages = DivideUp(span.end(), kPageTokens);
    Require(span.first_page >= 0 && span.first_page + pages <= inputs.page_table_size,
            "a span's {} pages from entry {} run past the page table, which has {}", pages, span.first_page,
            inputs.page_table_size);
  }
  for (Index entry = 0; entry < inputs.page_table_size; ++entry) {
    const int32_t page = inputs.page_table[entry];
    Require(page >= 0 && page < inputs.pages, "page {} is outside the cache, which has {}", page, inputs.pages);
  }
}

}  // namespace qwen
