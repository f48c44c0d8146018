#include "core/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "core/segment.h"

namespace qwen {
namespace {

constexpr Index kMostHeads = 1024, kMostLayers = 1024;
constexpr Index kQueriesPerChunk = 64;  // they take turns over a segment while it is in the second cache
constexpr Index kEnoughTasks = 64;      // with fewer chunks, each is divided by segment too

// Neighbouring tokens of one span, with the query heads that share one KV head.
struct Chunk {
  const Span* span;
  Index kv_head;
  Range positions;
  Index first_token;  // in the step
  Range segments{};
  Index first_partial = 0;  // in queries, if it is divided

  [[nodiscard]] Index tokens() const { return positions.end - positions.begin; }
  [[nodiscard]] bool is_whole_span() const { return tokens() == span->count; }
};

class PartialSpace {
 public:
  Partials Take(Index queries, Index head_dim) { return {sums_.Take(queries * head_dim), weights_.Take(queries)}; }

 private:
  Scratch<float> sums_;
  Scratch<Exponentials> weights_;
};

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
        size_(spec_.head_dim()) {}

  void Run() {
    const Index chunk_tokens = std::max<Index>(kQueriesPerChunk / spec_.group(), 1);
    std::vector<Chunk> chunks, writes;
    Index token = 0;
    for (const Span& span : in_.spans) {
      for (Index head = 0; head < spec_.kv_heads; ++head) {
        for (Index at = span.start; at < span.end(); at += chunk_tokens) {
          Chunk chunk{&span, head, {at, std::min(at + chunk_tokens, span.end())}, token + at - span.start};
          chunk.segments = {Visible(at).begin / kSegmentTokens, DivideUp(chunk.positions.end, kSegmentTokens)};
          chunks.push_back(chunk);
        }
        // A chunk that is a whole span writes its own tokens as it goes. The others' must be there before any starts.
        for (Index at = span.start; span.count > chunk_tokens && at < span.end(); at = RoundUp(at + 1, kPageTokens)) {
          writes.push_back(
              {&span, head, {at, std::min(RoundUp(at + 1, kPageTokens), span.end())}, token + at - span.start});
        }
      }
      token += span.count;
    }
    machine_.run(static_cast<Index>(writes.size()), [&](Index task) { Write(writes[task], writes[task].positions); });
    if (chunks.size() < kEnoughTasks) return RunDivided(chunks);
    machine_.run(static_cast<Index>(chunks.size()), [&](Index task) { RunWhole(chunks[task]); });
  }

 private:
  void RunWhole(const Chunk& chunk) const {
    thread_local PartialSpace total_space, next_space;
    const Queries queries = Prepare(chunk);
    const Partials total = total_space.Take(queries.count, size_), next = next_space.Take(queries.count, size_);
    Attend(chunk, queries, chunk.segments.begin, total);
    for (Index segment = chunk.segments.begin + 1; segment < chunk.segments.end; ++segment) {
      Attend(chunk, queries, segment, next);
      Merge(kernels_, next, queries.count, size_, total);
    }
    Finish(chunk, total);
  }

  // A task for each segment. Whichever ends a chunk's last merges them all.
  void RunDivided(std::vector<Chunk>& chunks) const {
    thread_local PartialSpace space;
    std::vector<std::pair<size_t, Index>> tasks;
    std::vector<std::atomic<Index>> done(chunks.size());
    Index partial_count = 0;
    for (size_t number = 0; number < chunks.size(); ++number) {
      chunks[number].first_partial = partial_count;
      for (Index segment = chunks[number].segments.begin; segment < chunks[number].segments.end; ++segment) {
        tasks.emplace_back(number, segment);
        partial_count += chunks[number].tokens() * spec_.group();
      }
    }
    const Partials all = space.Take(partial_count, size_);
    machine_.run(static_cast<Index>(tasks.size()), [&](Index task) {
      const auto [number, segment] = tasks[task];
      const Chunk& chunk = chunks[number];
      const Queries queries = Prepare(chunk);
      const auto partials = [&](Index index) { return all.From(chunk.first_partial + index * queries.count, size_); };
      const Index segments = chunk.segments.end - chunk.segments.begin;
      Attend(chunk, queries, segment, partials(segment - chunk.segments.begin));
      if (++done[number] < segments) return;
      for (Index index = 1; index < segments; ++index)
        Merge(kernels_, partials(index), queries.count, size_, partials(0));
      Finish(chunk, partials(0));
    });
  }

  void Attend(const Chunk& chunk, const Queries& queries, Index segment, const Partials& out) const {
    if (chunk.is_whole_span()) {
      Write(chunk, {std::max(chunk.positions.begin, segment * kSegmentTokens),
                    std::min(chunk.positions.end, (segment + 1) * kSegmentTokens)});
    }
    const HeadCache cache = CacheOf(chunk);
    for (Index first = 0; first < queries.count; first += kSegmentQueries) {
      const Queries few{queries.vectors + first * size_, queries.visible + first,
                        std::min(kSegmentQueries, queries.count - first)};
      AttendSegment(kernels_, cache, few, segment, out.From(first, size_));
    }
  }

  void Write(const Chunk& chunk, Range positions) const {
    const HeadCache cache = CacheOf(chunk);
    alignas(kCacheLine) float key[kLargestHead];
    for (Index position = positions.begin; position < positions.end; ++position) {
      const Index token = chunk.first_token + position - chunk.positions.begin;
      NormAndTurn(layer_.k_norm_, token, spec_.heads + chunk.kv_head, key);
      const float* value = HeadOf(token, spec_.heads + spec_.kv_heads + chunk.kv_head);
      layer_.writer_.Write(kernels_, cache.TileAt(position), position % kPageTokens, key, value);
    }
  }

  // Token by token, and within a token head by head. Valid until this thread prepares another chunk.
  [[nodiscard]] Queries Prepare(const Chunk& chunk) const {
    thread_local Scratch<float> vector_space;
    thread_local Scratch<Range> range_space;
    const Index group = spec_.group(), count = chunk.tokens() * group;
    float* vectors = vector_space.Take(count * size_);
    Range* visible = range_space.Take(count);
    for (Index query = 0; query < count; ++query) {
      NormAndTurn(layer_.q_norm_, chunk.first_token + query / group, chunk.kv_head * group + query % group,
                  vectors + query * size_);
      visible[query] = Visible(chunk.positions.begin + query / group);
    }
    kernels_.blend(vectors, 1 / std::sqrt(static_cast<float>(size_)), vectors, 0, count * size_, vectors);
    return {vectors, visible, count};
  }

  void Finish(const Chunk& chunk, const Partials& total) const {
    const Index group = spec_.group();
    for (Index query = 0; query < chunk.tokens() * group; ++query) {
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

  [[nodiscard]] Range Visible(Index position) const {
    return {spec_.window > 0 ? std::max<Index>(position + 1 - spec_.window, 0) : 0, position + 1};
  }

  [[nodiscard]] HeadCache CacheOf(const Chunk& chunk) const {
    const Index offset = (spec_.layer * spec_.kv_heads + chunk.kv_head) * Tile::Bytes(size_, spec_.element);
    return {in_.pool + offset, in_.page_bytes, in_.page_table + chunk.span->first_page,
            chunk.span->end(), size_,          spec_.element};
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
          "the KV heads must divide the heads, of which there may be 1024");
  Require(spec_.head_dim() > 0 && spec_.head_dim() <= kLargestHead && spec_.head_dim() % kWidestLanes == 0,
          "a head's size must be a multiple of 16, up to 512");
  Require(spec_.layer >= 0 && spec_.layer < spec_.layers && spec_.layers <= kMostLayers, "the layer is out of range");
  Require(2 * spec_.pairs() <= spec_.head_dim(), "RoPE turns more channels than a head has");
  Require(spec_.window >= 0, "the window is negative");
}

void Attention::Load(const WeightFile& file) {
  q_norm_ = {file.Floats(spec_.q_norm, spec_.head_dim()), spec_.epsilon};
  k_norm_ = {file.Floats(spec_.k_norm, spec_.head_dim()), spec_.epsilon};
  writer_ = TileWriter(spec_.element, spec_.head_dim(), spec_.frequencies, k_norm_.gains);
}

void Attention::Run(const Machine& machine, const AttentionInputs& inputs, float* out) const {
  Check(inputs);
  Pass(*this, machine, inputs, out).Run();
}

void Attention::Check(const AttentionInputs& inputs) const {
  Require(inputs.page_bytes == spec_.layers * spec_.kv_heads * Tile::Bytes(spec_.head_dim(), spec_.element),
          "the cache's pages have the wrong size for this model and cache type");
  Require(reinterpret_cast<uintptr_t>(inputs.pool) % alignof(float) == 0, "the cache is not aligned");
  for (const Span& span : inputs.spans) {
    Require(span.first_page >= 0 && span.first_page + DivideUp(span.end(), kPageTokens) <= inputs.page_table_size,
            "a span runs past the page table");
  }
  const auto in_pool = [&](int32_t page) { return page >= 0 && page < inputs.pages; };
  Require(std::all_of(inputs.page_table, inputs.page_table + inputs.page_table_size, in_pool),
          "a page is outside the cache");
}

}  // namespace qwen
