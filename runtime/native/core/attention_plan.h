// How one step's attention is cut into tasks of similar size, enough for many threads. No output's bits depend on it.
#pragma once

#include <vector>

#include "core/attention.h"

namespace qwen {

// Neighbouring tokens of one span, with the query heads that share one KV head.
struct Tokens {
  const Span* span;
  Index kv_head;
  Range positions;
  Index first_token;  // in the step
};

// Tokens that attend together, and so share each tile while it is in the processor's cache.
struct Chunk : Tokens {
  Index queries;
  Range segments;
  bool writes;          // its own tokens, as it goes
  Index task_segments;  // how many one task takes
  Index total_row;      // of the running total of a chunk that is divided

  [[nodiscard]] bool divided() const { return task_segments < segments.end - segments.begin; }
};

// One parallel region. A divided chunk's results wait to be merged in order, and there is room for only so many.
struct Wave {
  // The segments of one chunk that fall in this wave.
  struct Part {
    const Chunk* chunk;
    Range segments;
    Index first_row, tasks;

    [[nodiscard]] Index RowOf(Index segment) const { return first_row + (segment - segments.begin) * chunk->queries; }
  };
  struct Piece {
    Index part;
    Range segments;
  };

  std::vector<Part> parts;
  std::vector<Piece> tasks;
  Index rows = 0;  // of results: one for each query and segment
};

class AttentionPlan {
 public:
  AttentionPlan(const AttentionSpec& spec, const AttentionInputs& inputs);
  AttentionPlan(const AttentionPlan&) = delete;  // the waves point into it
  AttentionPlan& operator=(const AttentionPlan&) = delete;

  // These run in turn. A write is to one tile, and is late if it must follow that of the tile's first position.
  std::vector<Tokens> writes, late_writes;
  std::vector<Wave> waves;
  Index total_rows = 0;

 private:
  [[nodiscard]] Index WorkOf(Range positions) const;
  [[nodiscard]] Index ChunkTokens(const Span& span) const;
  void AddChunk(const Tokens& tokens, bool writes_itself);
  void AddTasks(const Chunk& chunk);

  const AttentionSpec& spec_;
  Index task_work_ = 0, wave_rows_;
  std::vector<Chunk> chunks_;
};

}  // namespace qwen
