#include "core/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "core/page_sharing.h"
#include "core/segment.h"

namespace qwen {
namespace {

constexpr Index kMostHeads = 1024, kMostLayers = 1024;
constexpr Index kQueriesPerChunk = 64;  // they take turns over a segment while it is in the second cache
constexpr Index kEnoughTasks = 64;      // with fewer chunks, each is divided by segment too
constexpr Index kWaveBytes = 8 << 20;   // of the segments' results that wait to be merged

// Neighbouring tokens of one span, with the query heads that share one KV head.
struct Chunk {
  const Span* span;
  Index kv_head;
  Range positions;
  Index first_token;  // in the step
  Range segments{};
  bool writes = false;  // its own tokens, as it goes

  [[nodiscard]] Index tokens() const { return positions.end - positions.begin; }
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
        size_(spec_.head_dim) {}

  void Run() {
    const Index chunk_tokens = std::max<Index>(kQueriesPerChunk / spec_.group(), 1);
    const bool shared = WritesSharedPage(in_.spans, in_.page_table);
    std::vector<Chunk> chunks, page_starts, page_rests;
    Index token = 0;
    for (const Span& span : in_.spans) {
      // Tokens that any other chunk reads must be in the cache before the first chunk starts.
      const bool write_first = shared || span.count > chunk_tokens;
      for (Index head = 0; head < spec_.kv_heads; ++head) {
        const auto part = [&](Index begin, Index end) {
          return Chunk{.span = &span,
                       .kv_head = head,
                       .positions = {begin, std::min(end, span.end())},
                       .first_token = token + begin - span.start};
        };
        for (Index at = span.start; at < span.end(); at += chunk_tokens) {
          Chunk& chunk = chunks.emplace_back(part(at, at + chunk_tokens));
          chunk.segments = {Visible(at).begin / kSegmentTokens, DivideUp(chunk.positions.end, kSegmentTokens)};
          chunk.writes = !write_first;
        }
        for (Index at = span.start; write_first && at < span.end(); at = RoundUp(at + 1, kPageTokens)) {
          (at % kPageTokens == 0 ? page_starts : page_rests).push_back(part(at, RoundUp(at + 1, kPageTokens)));
        }
      }
      token += span.count;
    }
    WriteAll(page_starts);  // first, since a page's first key sets the int8 grid of the others
    WriteAll(page_rests);
    if (chunks.size() < kEnoughTasks) return RunDivided(chunks);
    machine_.run(static_cast<Index>(chunks.size()), [&](Index task) { RunWhole(chunks[task]); });
  }

 private:
  void WriteAll(const std::vector<Chunk>& parts) const {
    machine_.run(static_cast<Index>(parts.size()), [&](Index task) { Write(parts[task], parts[task].positions); });
  }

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

  // A task for each segment, in waves, so that the space does not grow with the context. A chunk's first segment
  // starts its total. Whichever task ends the chunk's part of a wave merges that part into the total, in order.
  void RunDivided(const std::vector<Chunk>& chunks) const {
    std::vector<Index> first_tasks{0};  // of each chunk, and past the last
    Index most_queries = 1;
    for (const Chunk& chunk : chunks) {
      first_tasks.push_back(first_tasks.back() + chunk.segments.end - chunk.segments.begin);
      most_queries = std::max(most_queries, chunk.tokens() * spec_.group());
    }
    const Index tasks = first_tasks.back(), task_bytes = most_queries * size_ * static_cast<Index>(sizeof(float));
    const Index wave_tasks = std::min(tasks, std::max<Index>(kWaveBytes / task_bytes, 1));
    PartialSpace total_space, wave_space;
    const Partials totals = total_space.Take(static_cast<Index>(chunks.size()) * most_queries, size_);
    const Partials results = wave_space.Take(wave_tasks * most_queries, size_);

    for (Index first = 0; first < tasks; first += wave_tasks) {
      const Range wave{first, std::min(first + wave_tasks, tasks)};
      const auto result_of = [&](Index task) { return results.From((task - wave.begin) * most_queries, size_); };
      std::vector<std::atomic<Index>> done(chunks.size());
      machine_.run(wave.end - wave.begin, [&](Index in_wave) {
        const Index task = wave.begin + in_wave;
        const Index number = std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - first_tasks.begin() - 1;
        const Chunk& chunk = chunks[number];
        const Range own{first_tasks[number], first_tasks[number + 1]};
        const Queries queries = Prepare(chunk);
        const Partials total = totals.From(number * most_queries, size_);
        Attend(chunk, queries, chunk.segments.begin + task - own.begin, task == own.begin ? total : result_of(task));

        const Range part{std::max(own.begin, wave.begin), std::min(own.end, wave.end)};
        if (++done[number] < part.end - part.begin) return;
        for (Index next = std::max(part.begin, own.begin + 1); next < part.end; ++next)
          Merge(kernels_, result_of(next), queries.count, size_, total);
        if (part.end == own.end) Finish(chunk, total);
      });
    }
  }

  void Attend(const Chunk& chunk, const Queries& queries, Index segment, const Partials& out) const {
    if (chunk.writes) {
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
    return {.first_tile = in_.pool + offset,
            .page_bytes = in_.page_bytes,
            .pages = in_.page_table + chunk.span->first_page,
            .length = chunk.span->end(),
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
