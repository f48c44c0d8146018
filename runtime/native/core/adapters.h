// What the adapters of a step's rows add to one matrix's product: up * (down * x).
//
// The host keeps all adapters in one pool of bytes. Offsets within an adapter count from its start.
//
//   adapter   an Entry for each matrix, in the order of the graph's products  |  what those point to
//   down      factor[rank][columns]
//   up        factor[strips][depth][16], for each 16 rows of the matrix
//   firsts    int32[strips]: the first of the `depth` ranks that a strip takes, or -1 for none
//
// So the parts of a joined matrix, such as Q, K and V, each have ranks of their own at no cost to the others.
// Factors are bfloat16 for a quantized matrix, and floats for any other.
#pragma once

#include <vector>

#include "core/memory.h"

namespace qwen {

// A row of the `adapter_spans` input.
struct AdapterSpan {
  int64_t tokens, rows;  // as in its Span
  int64_t adapter;       // an offset into the pool, or -1
};

class LowRank {
 public:
  // Those that go through the matrix: all tokens, or else all rows.
  struct Inputs {
    const AdapterSpan* spans;
    Index span_count, rows;
  };
  struct Matrix {
    Index number, rows, columns;
    bool takes_floats;
  };

  LowRank(const WeightFile& pool, const Matrix& matrix, const Inputs& inputs);

  [[nodiscard]] bool empty() const { return runs_.empty(); }

  // In this order: each row is kept, then all are projected, and then each strip of the outputs is added to.
  void Keep(Index row, const float* x) const;
  void Project(const Machine& machine) const;
  // `out` is [rows][kPanelRows], at the strip's first column.
  void Add(const Kernels& kernels, Index strip, Range rows, float* out) const;

 private:
  struct Entry {
    int64_t rows, columns, rank, depth;  // a rank of 0 leaves the matrix alone
    int64_t down, up, firsts;
  };

  // Neighbouring rows with one adapter.
  struct Run {
    Range rows;
    Index adapter, rank, depth;
    Factors down, up;
    const int32_t* firsts;
  };

  void AddRun(const WeightFile& pool, Range rows, Index adapter);

  Matrix matrix_;
  std::vector<Run> runs_;
  Index widest_ = 0;                             // of the ranks
  float *x_ = nullptr, *projections_ = nullptr;  // [rows][columns] and [rows][widest]
};

}  // namespace qwen
