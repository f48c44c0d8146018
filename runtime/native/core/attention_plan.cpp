#include "core/attention_plan.h"

#include <algorithm>

#include "core/page_sharing.h"
#include "core/segment.h"

namespace qwen {
namespace {

constexpr Index kEnoughTasks = 128;
constexpr Index kMostQueries = 4 * kBlockQueries;  // of a chunk
constexpr Index kReadingCost = 4;                  // reading a position from memory takes as long as this many queries
constexpr Index kWaveBytes = 8 << 20;

}  // namespace

AttentionPlan::AttentionPlan(const AttentionSpec& spec, const AttentionInputs& inputs) : waves(1), spec_(spec) {
  for (const Span& span : inputs.spans) task_work_ += WorkOf({span.start, span.end()});
  task_work_ = DivideUp(task_work_ * spec.kv_heads, kEnoughTasks);

  const bool shared = WritesSharedPage(inputs.spans, inputs.page_table);
  Index token = 0;
  for (const Span& span : inputs.spans) {
    const auto tokens = [&](Index begin, Index end) {
      return Tokens{&span, {begin, std::min(end, span.end())}, token + begin - span.start};
    };
    const Index chunk_tokens = ChunkTokens(span);
    // Tokens that any other chunk reads must be in the cache before the first chunk starts.
    const bool write_first = shared || span.count > chunk_tokens;
    for (Index at = span.start; write_first && at < span.end(); at = RoundUp(at + 1, kPageTokens)) {
      (shared && at % kPageTokens != 0 ? late_writes : writes).push_back(tokens(at, RoundUp(at + 1, kPageTokens)));
    }
    // The longest first, so that short ones are left to even out the threads' ends.
    for (Index at = span.start + RoundUp(span.count, chunk_tokens); at > span.start; at -= chunk_tokens) {
      AddChunk(tokens(at - chunk_tokens, at), !write_first);
    }
    token += span.count;
  }

  waves[0].tasks.reserve(2 * kEnoughTasks);
  for (Index head = 0; head < spec.kv_heads; ++head) {
    for (const Chunk& chunk : chunks_) {
      if (!chunk.divided) waves[0].tasks.push_back({&chunk, head, chunk.segments.begin, 0});
    }
  }
  for (const Chunk& chunk : chunks_) {
    if (chunk.divided) Divide(chunk);
  }
}

// For one KV head, in queries times the positions that each sees.
Index AttentionPlan::WorkOf(Range positions) const {
  const Range seen = spec_.Visible((positions.begin + positions.end) / 2);
  return (kReadingCost + (positions.end - positions.begin) * spec_.group()) * (seen.end - seen.begin);
}

// Smaller chunks need no merging, but each reads the cache again, which a long context makes dear.
Index AttentionPlan::ChunkTokens(const Span& span) const {
  if (span.count * spec_.group() <= kMostQueries) return span.count;
  const Range seen = spec_.Visible(span.start + span.count / 2);
  const Index length = seen.end - seen.begin, fewest = length < 2 * kSegmentTokens ? kBlockQueries : kMostQueries / 2;
  const Index queries = std::clamp(task_work_ / length / kBlockQueries * kBlockQueries, fewest, kMostQueries);
  return std::max<Index>(queries / spec_.group(), 1);
}

void AttentionPlan::AddChunk(const Tokens& tokens, bool writes_itself) {
  const Range positions = tokens.positions;
  const Index queries = (positions.end - positions.begin) * spec_.group();
  const Range segments{SegmentAt(spec_.Visible(positions.begin).begin),
                       SegmentAt(spec_.Visible(positions.end - 1).end - 1) + 1};
  // Few queries wait on memory, which is fastest in a divided chunk's order. Many are divided only for balance.
  const bool divided = segments.end - segments.begin > 1 &&
                       (tokens.span->count * spec_.group() <= kBlockQueries || WorkOf(positions) > 3 * task_work_);
  chunks_.push_back({tokens, queries, segments, writes_itself, divided, total_rows});
  if (divided) total_rows += spec_.kv_heads * queries;
}

// A page's heads lie side by side, so they take their turns at one segment before any goes on to the next.
void AttentionPlan::Divide(const Chunk& chunk) {
  const Index most_rows = kWaveBytes / (spec_.head_dim * static_cast<Index>(sizeof(float)));
  for (Index segment = chunk.segments.begin; segment < chunk.segments.end; ++segment) {
    if (waves.back().rows >= most_rows) waves.emplace_back();
    Wave& wave = waves.back();
    if (wave.parts.empty() || wave.parts.back().chunk != &chunk)
      wave.parts.push_back({&chunk, {segment, segment}, wave.rows});
    ++wave.parts.back().segments.end;
    for (Index head = 0; head < spec_.kv_heads; ++head, wave.rows += chunk.queries) {
      wave.tasks.push_back({&chunk, head, segment, wave.rows});
    }
  }
}

}  // namespace qwen
