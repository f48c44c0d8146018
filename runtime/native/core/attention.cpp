#include "core/attention.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <utility>

#include "core/attention_plan.h"
#include "core/segment.h"

namespace qwen {
namespace {

constexpr Index kMostHeads = 1024, kMostLayers = 1024, kKeptHeads = 8;

class PartialSpace {
 public:
  Partials Take(Index queries, Index head_dim) { return {sums_.Take(queries * head_dim), weights_.Take(queries)}; }

 private:
  Scratch<float> sums_;
  Scratch<Exponentials> weights_;
};

struct QuerySpace {
  std::array<Index, 3> owner{};  // the pass, the first token and the KV head
  Scratch<float> vectors, steps;
  Scratch<int16_t> codes;
  Scratch<Range> visible;
};

std::atomic<Index> passes{0};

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
      const auto count = static_cast<Index>(wave.tasks.size());
      machine_.run(count, [&](Index task) {
        const Wave::Piece &piece = wave.tasks[task], &next = wave.tasks[std::min(task + 1, count - 1)];
        if (!piece.chunk->divided) return RunWhole(piece, next);
        Attend(piece, Prepare(piece), next, results.From(piece.row, size_));
      });
      if (!wave.parts.empty()) MergeAll(wave.parts, results, totals);
    }
  }

 private:
  void WriteAll(const std::vector<Tokens>& writes) const {
    if (writes.empty()) return;
    machine_.run(static_cast<Index>(writes.size()) * spec_.kv_heads, [&](Index task) {
      const Tokens& tokens = writes[task / spec_.kv_heads];
      Write(tokens, task % spec_.kv_heads, tokens.positions);
    });
  }

  void RunWhole(Wave::Piece piece, const Wave::Piece& next_task) const {
    thread_local PartialSpace total_space, result_space;
    const Chunk& chunk = *piece.chunk;
    const Queries queries = Prepare(piece);
    const Partials total = total_space.Take(chunk.queries, size_), result = result_space.Take(chunk.queries, size_);
    for (; piece.segment < chunk.segments.end; ++piece.segment) {
      const Wave::Piece next{&chunk, piece.kv_head, piece.segment + 1, 0};
      const bool first = piece.segment == chunk.segments.begin;
      Attend(piece, queries, next.segment < chunk.segments.end ? next : next_task, first ? total : result);
      if (!first) Merge(kernels_, result, chunk.queries, size_, total);
    }
    for (Index query = 0; query < chunk.queries; ++query) Finish(chunk, piece.kv_head, query, total.From(query, size_));
  }

  void MergeAll(const std::vector<Wave::Part>& parts, const Partials& results, const Partials& totals) const {
    const Chunk &first = *parts.front().chunk, &last = *parts.back().chunk;
    machine_.ForEachRow(last.total_row + spec_.kv_heads * last.queries - first.total_row, [&](Index number) {
      const Index total_row = first.total_row + number;
      const auto is_past = [](Index row, const Wave::Part& part) { return row < part.chunk->total_row; };
      const Wave::Part& part = *(std::upper_bound(parts.begin(), parts.end(), total_row, is_past) - 1);
      const Chunk& chunk = *part.chunk;
      const Index own = total_row - chunk.total_row;
      const Partials total = totals.From(total_row, size_);
      if (part.segments.begin == chunk.segments.begin) *total.weights = {0, 0};
      for (Index turn = 0; turn < part.segments.end - part.segments.begin; ++turn) {
        Merge(kernels_, results.From(part.first_row + turn * spec_.kv_heads * chunk.queries + own, size_), 1, size_,
              total);
      }
      if (part.segments.end == chunk.segments.end) Finish(chunk, own / chunk.queries, own % chunk.queries, total);
    });
  }

  void Attend(const Wave::Piece& piece, const Queries& queries, const Wave::Piece& next, const Partials& out) const {
    const Chunk& chunk = *piece.chunk;
    const Range positions = PositionsOf(piece.segment);
    if (chunk.writes) {
      Write(chunk, piece.kv_head,
            {std::max(chunk.positions.begin, positions.begin), std::min(chunk.positions.end, positions.end)});
    }
    AttendSegment(kernels_, {CacheOf(chunk, piece.kv_head), positions}, queries,
                  {CacheOf(*next.chunk, next.kv_head), PositionsOf(next.segment)}, out);
  }

  void Write(const Tokens& tokens, Index kv_head, Range positions) const {
    const HeadCache cache = CacheOf(tokens, kv_head);
    alignas(kCacheLine) float key[kLargestHead];
    for (Index position = positions.begin; position < positions.end; ++position) {
      const Index token = tokens.first_token + position - tokens.positions.begin;
      NormAndTurn(layer_.k_norm_, token, spec_.heads + kv_head, key);
      const float* value = HeadOf(token, spec_.heads + spec_.kv_heads + kv_head);
      layer_.writer_.Write(kernels_, cache.TileAt(position), position % kPageTokens, key, value);
    }
  }

  // Token by token, and within a token head by head. Valid until this thread prepares others.
  [[nodiscard]] Queries Prepare(const Wave::Piece& piece) const {
    // A divided chunk's heads take turns, so each keeps its queries for the next segment.
    thread_local QuerySpace spaces[kKeptHeads];
    const Chunk& chunk = *piece.chunk;
    QuerySpace& space = spaces[chunk.divided ? piece.kv_head % kKeptHeads : 0];
    const Index group = spec_.group(), count = chunk.queries;
    float *vectors = space.vectors.Take(count * size_), *steps = space.steps.Take(count);
    int16_t* codes = space.codes.Take(count * size_);
    Range* visible = space.visible.Take(count);
    const std::array owner{number_, chunk.first_token, piece.kv_head};
    if (std::exchange(space.owner, owner) == owner) return {vectors, codes, steps, visible, count};

    for (Index query = 0, token = 0; query < count; ++token) {
      for (Index head = piece.kv_head * group; head < (piece.kv_head + 1) * group; ++head, ++query) {
        NormAndTurn(layer_.q_norm_, chunk.first_token + token, head, vectors + query * size_);
        visible[query] = spec_.Visible(chunk.positions.begin + token);
      }
    }
    const float factor = 1 / std::sqrt(static_cast<float>(size_));
    if (spec_.element == Element::kHalf) {
      for (Index q = 0; q < count; ++q) steps[q] = SmallestStep(kernels_.measure(vectors + q * size_, size_));
      for (Index q = 0; q < count; ++q) {
        kernels_.to_int16(vectors + q * size_, 1 / steps[q], size_, codes + q * size_);
        steps[q] *= factor;
      }
    } else {
      kernels_.blend(vectors, factor, vectors, 0, count * size_, vectors);
    }
    return {vectors, codes, steps, visible, count};
  }

  void Finish(const Chunk& chunk, Index kv_head, Index query, const Partials& total) const {
    const Index group = spec_.group(), token = chunk.first_token + query / group,
                head = kv_head * group + query % group;
    float* out = out_ + (token * spec_.heads + head) * size_;
    kernels_.blend(total.sums, 1 / total.weights->sum, total.sums, 0, size_, out);
    if (spec_.gated) kernels_.sigmoid_gate(out, HeadOf(token, spec_.heads + 2 * spec_.kv_heads + head), size_, out);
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

  [[nodiscard]] HeadCache CacheOf(const Tokens& tokens, Index kv_head) const {
    const Index offset = (spec_.layer * spec_.kv_heads + kv_head) * Tile::Bytes(size_, spec_.element);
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
  Index number_ = ++passes;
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
