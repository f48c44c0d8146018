// A step's tokens lie end to end along one axis. Each span says whose they are.
#pragma once

#include <cstdint>

#include "core/common.h"

namespace qwen {

// A row of the `spans` input.
struct Span {
  int32_t start;       // the first token's position in its sequence
  int32_t count;       // of tokens
  int32_t rows;        // logits are wanted after this many of the last
  int32_t first_page;  // where the sequence's pages begin in the page table

  [[nodiscard]] Index end() const { return Index{start} + count; }
};

class Spans {
 public:
  Spans(const Span* spans, Index size) : begin_(spans), end_(spans + size) {
    for (const Span& span : *this) {
      Require(span.start >= 0 && span.count >= 1 && span.end() <= kLargestDimension,
              "a span of {} tokens from position {} is out of range", span.count, span.start);
      Require(span.rows >= 0 && span.rows <= span.count, "a span wants no more rows than its {} tokens, not {}",
              span.count, span.rows);
      tokens_ += span.count;
      rows_ += span.rows;
    }
    Require(tokens_ <= kLargestDimension, "a step has too many tokens: {}", tokens_);
  }

  [[nodiscard]] const Span* begin() const { return begin_; }
  [[nodiscard]] const Span* end() const { return end_; }
  [[nodiscard]] Index size() const { return end_ - begin_; }
  [[nodiscard]] Index tokens() const { return tokens_; }
  [[nodiscard]] Index rows() const { return rows_; }

 private:
  const Span *begin_, *end_;
  Index tokens_ = 0, rows_ = 0;
};

}  // namespace qwen
