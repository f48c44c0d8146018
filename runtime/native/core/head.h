// The likeliest tokens of each row of logits, rescored from a finer table if there is one.
#pragma once

#include "core/stored_matrix.h"

namespace qwen {

// Room for `count` entries in each row, best first. No other logit of the row is above its bound.
// The bound is NaN, and the entries mean nothing, if any logit is not finite.
struct Shortlists {
  Index count;
  int32_t* ids;
  float* logits;
  float* bounds;
};

struct Rescoring {
  const StoredMatrix* table;  // may be null
  const float* hidden;        // [rows][width]
  Index width;
};

void Shortlist(const Machine& machine, float* logits, Index rows, Index vocabulary, const Rescoring& rescoring,
               const Shortlists& out);

}  // namespace qwen
