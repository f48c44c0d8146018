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

AttentionPlan::AttentionPlan(const AttentionSpec& spec, const AttentionInputs& inputs)
    : spec_(spec), wave_rows_(kWaveBytes / (spec.head_dim * static_cast<Index>(sizeof(float)))) {
  for (const Span& span : inputs.spans) task_work_ += WorkOf({span.start, span.end()});
  task_work_ = DivideUp(task_work_ * spec.kv_heads, kEnoughTasks);

  const bool shared = WritesSharedPage(inputs.spans, inputs.page_table);
  Index token = 0;
  for (const Span& span : inputs.spans) {
    const Index chunk_tokens = ChunkTokens(span);
    // Tokens that any other chunk reads must be in the cache before the first chunk starts.
    const bool write_first = shared || span.count > chunk_tokens;
    for (Index head = 0; head < spec.kv_heads; ++head) {
      const auto tokens = [&](Index begin, Index end) {
        return Tokens{&span, head, {begin, std::min(end, span.end())}, token + begin - span.start};
      };
      // The longest first, so that short ones are left to even out the threads' ends.
      for (Index at = span.start + RoundUp(span.count, chunk_tokens); at > span.start; at -= chunk_tokens) {
        AddChunk(tokens(at - chunk_tokens, at), !write_first);
      }
      for (Index at = span.start; write_first && at < span.end(); at = RoundUp(at + 1, kPageTokens)) {
        (shared && at % kPageTokens != 0 ? late_writes : writes).push_back(tokens(at, RoundUp(at + 1, kPageTokens)));
      }
    }
    token += span.count;
  }
  waves.emplace_back().tasks.reserve(2 * kEnoughTasks);
  for (const Chunk& chunk : chunks_) AddTasks(chunk);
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
  const Range segments{SegmentAt(spec_.Visible(positions.begin).begin), SegmentAt(positions.end - 1) + 1};
  Index task_segments = segments.end - segments.begin;
  // Dividing costs the more, the more queries have to be merged.
  if (WorkOf(positions) > (queries < kBlockQueries ? 2 : 3) * task_work_) {
    const Index wanted = task_work_ / ((kReadingCost + queries) * kSegmentTokens);
    task_segments = std::clamp<Index>(wanted, 1, wave_rows_ / queries);
  }
  chunks_.push_back({tokens, queries, segments, writes_itself, task_segments, total_rows});
  if (chunks_.back().divided()) total_rows += queries;
}

void AttentionPlan::AddTasks(const Chunk& chunk) {
  for (Index first = chunk.segments.begin; first < chunk.segments.end; first += chunk.task_segments) {
    const Range segments{first, std::min(first + chunk.task_segments, chunk.segments.end)};
    const Index rows = chunk.divided() ? (segments.end - first) * chunk.queries : 0;
    if (waves.back().rows + rows > wave_rows_) waves.emplace_back();
    Wave& wave = waves.back();
    if (wave.parts.empty() || wave.parts.back().chunk != &chunk) wave.parts.push_back({&chunk, segments, wave.rows, 0});
    wave.parts.back().segments.end = segments.end;
    ++wave.parts.back().tasks;
    wave.tasks.push_back({static_cast<Index>(wave.parts.size()) - 1, segments});
    wave.rows += rows;
  }
}

}  // namespace qwen
