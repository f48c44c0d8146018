// How one step's attention is cut into tasks of similar size, enough for many threads. No output's bits depend on it.
#pragma once

#include <vector>

#include "core/attention.h"

namespace qwen {

// Neighbouring tokens of one span.
struct Tokens {
  const Span* span;
  Range positions;
  Index first_token;  // in the step
};

// Tokens that attend together. Those of their queries that share a KV head share each load of its tiles.
struct Chunk : Tokens {
  Index queries;  // for each KV head
  Range segments;
  bool writes;      // its own tokens, as it goes
  bool divided;     // into a task for each segment
  Index total_row;  // where the running totals of a divided chunk start
};

// One parallel region, and then the merging of its divided chunks' results, of which there is room for only so many.
// A row of results or of totals is one query's. Results are [segment][KV head][query], and totals [KV head][query].
struct Wave {
  struct Piece {
    const Chunk* chunk;
    Index kv_head;
    Index segment, row;  // a chunk that is not divided starts from this segment, and has no row
  };
  // The segments of a divided chunk that fall in this wave.
  struct Part {
    const Chunk* chunk;
    Range segments;
    Index first_row;
  };

  std::vector<Piece> tasks;
  std::vector<Part> parts;
  Index rows = 0;
};

class AttentionPlan {
 public:
  AttentionPlan(const AttentionSpec& spec, const AttentionInputs& inputs);
  AttentionPlan(const AttentionPlan&) = delete;  // the waves point into it
  AttentionPlan& operator=(const AttentionPlan&) = delete;

  // These run in turn. A write is to one page, and is late if it must follow that of the page's first position.
  std::vector<Tokens> writes, late_writes;
  std::vector<Wave> waves;
  Index total_rows = 0;

 private:
  [[nodiscard]] Index WorkOf(Range positions) const;
  [[nodiscard]] Index ChunkTokens(const Span& span) const;
  void AddChunk(const Tokens& tokens, bool writes_itself);
  void Divide(const Chunk& chunk);

  const AttentionSpec& spec_;
  Index task_work_ = 0;
  std::vector<Chunk> chunks_;
};

}  // namespace qwen
