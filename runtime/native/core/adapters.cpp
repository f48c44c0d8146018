#include "core/adapters.h"

#include <algorithm>

namespace qwen {
namespace {

constexpr Index kLargestRank = 4096;
constexpr Index kRowsPerTask = 8;

template <typename Value>
const Value* ArrayAt(const WeightFile& pool, Index adapter, Index offset, Index count) {
  Require(offset >= 0 && offset <= INT64_MAX - adapter, "an adapter has the offset {}", offset);
  const uint8_t* bytes = pool.Bytes(adapter + offset, count * Index{sizeof(Value)});
  Require(reinterpret_cast<uintptr_t>(bytes) % alignof(Value) == 0, "an adapter's offset {} is not aligned", offset);
  return reinterpret_cast<const Value*>(bytes);
}

}  // namespace

LowRank::LowRank(const WeightFile& pool, const Matrix& matrix, const Inputs& inputs) : matrix_(matrix) {
  if (inputs.span_count == 0) return;
  const AdapterSpan* end = inputs.spans + inputs.span_count;
  Index tokens = 0, rows = 0;
  for (const AdapterSpan* span = inputs.spans; span < end; ++span) {
    Require(IsDimension(span->tokens) && span->rows >= 0 && span->rows <= span->tokens,
            "an adapter's span cannot have {} tokens and {} rows", span->tokens, span->rows);
    tokens += span->tokens;
    rows += span->rows;
  }
  Require(inputs.rows == tokens || inputs.rows == rows, "the adapters' spans do not add up to {} rows", inputs.rows);
  Index first = 0;
  for (const AdapterSpan* span = inputs.spans; span < end; ++span) {
    const Index count = inputs.rows == tokens ? span->tokens : span->rows;
    if (span->adapter >= 0 && count > 0) AddRun(pool, {first, first + count}, span->adapter);
    first += count;
  }
  if (runs_.empty()) return;
  thread_local Scratch<float> space;
  x_ = space.Take(inputs.rows * (matrix.columns + widest_));
  projections_ = x_ + inputs.rows * matrix.columns;
}

void LowRank::AddRun(const WeightFile& pool, Range rows, Index adapter) {
  if (!runs_.empty() && runs_.back().adapter == adapter && runs_.back().rows.end == rows.begin) {
    runs_.back().rows.end = rows.end;
    return;
  }
  const Entry& entry = *ArrayAt<Entry>(pool, adapter, matrix_.number * Index{sizeof(Entry)}, 1);
  if (entry.rank == 0) return;
  Require(entry.rows == matrix_.rows && entry.columns == matrix_.columns,
          "an adapter's matrix {} is {} x {}, and the model's is {} x {}", matrix_.number, entry.rows, entry.columns,
          matrix_.rows, matrix_.columns);
  Require(entry.rank <= kLargestRank && entry.rank % kRanksAtOnce == 0 && entry.depth > 0 && entry.depth <= entry.rank,
          "an adapter's matrix cannot have a rank of {} and a depth of {}", entry.rank, entry.depth);
  const Index strips = DivideUp(matrix_.rows, kGatedRows);
  const auto factors = [&](Index offset, Index count) -> Factors {
    if (matrix_.takes_floats) return {ArrayAt<float>(pool, adapter, offset, count), true};
    return {ArrayAt<uint16_t>(pool, adapter, offset, count), false};
  };
  runs_.push_back({.rows = rows,
                   .adapter = adapter,
                   .rank = entry.rank,
                   .depth = entry.depth,
                   .down = factors(entry.down, entry.rank * matrix_.columns),
                   .up = factors(entry.up, strips * entry.depth * kGatedRows),
                   .firsts = ArrayAt<int32_t>(pool, adapter, entry.firsts, strips)});
  widest_ = std::max<Index>(widest_, entry.rank);
}

void LowRank::Keep(Index row, const float* x) const { std::copy_n(x, matrix_.columns, x_ + row * matrix_.columns); }

void LowRank::Project(const Machine& machine) const {
  struct Batch {
    const Run* run;
    Range rows;
  };
  std::vector<Batch> batches;
  for (const Run& run : runs_) {
    for (Index row = run.rows.begin; row < run.rows.end; row += kRowsPerTask)
      batches.push_back({&run, {row, std::min(row + kRowsPerTask, run.rows.end)}});
  }
  const Index groups = widest_ / kRanksAtOnce, columns = matrix_.columns;
  machine.run(static_cast<Index>(batches.size()) * groups, [&](Index task) {
    const auto& [run, rows] = batches[task / groups];
    const Index rank = task % groups * kRanksAtOnce;
    if (rank >= run->rank) return;
    for (Index row = rows.begin; row < rows.end; ++row) {
      machine.kernels.project(run->down.From(rank * columns), x_ + row * columns, columns,
                              projections_ + row * widest_ + rank);
    }
  });
}

void LowRank::Add(const Kernels& kernels, Index strip, Range rows, float* out) const {
  if (strip * kGatedRows >= matrix_.rows) return;
  for (const Run& run : runs_) {
    const Range own{std::max(rows.begin, run.rows.begin), std::min(rows.end, run.rows.end)};
    const Index first = run.firsts[strip];
    if (own.empty() || first < 0) continue;
    Require(first + run.depth <= run.rank, "an adapter's strip takes ranks from {}, of {}", first, run.rank);
    kernels.expand({.projections = projections_ + own.begin * widest_ + first,
                    .factors = run.up.From(strip * run.depth * kGatedRows),
                    .out = out + (own.begin - rows.begin) * kPanelRows,
                    .rows = own.end - own.begin,
                    .depth = run.depth,
                    .stride = widest_,
                    .out_stride = kPanelRows});
  }
}

}  // namespace qwen
