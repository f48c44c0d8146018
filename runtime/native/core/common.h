// What every operator is given, and how it refuses bad input.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <stdexcept>

#include "kernels/kernels.h"

namespace qwen {

// No dimension is larger, so a product of two and a few small factors cannot overflow.
constexpr Index kLargestDimension = Index{1} << 24;

[[noreturn]] void Refuse(const char* message, std::initializer_list<Index> values);

// Each {} in the message takes the next value.
template <typename... Values>
void Require(bool condition, const char* message, Values... values) {
  if (!condition) Refuse(message, {static_cast<Index>(values)...});
}

inline bool IsDimension(Index size) { return size > 0 && size <= kLargestDimension; }
inline Index DivideUp(Index count, Index step) { return (count + step - 1) / step; }
inline Index RoundUp(Index count, Index step) { return DivideUp(count, step) * step; }

using Task = std::function<void(Index)>;

// Planes start at different places in a page, or their lines would compete for the same sets of the caches.
inline Index PlaneBytes(Index used) {
  constexpr Index kPageBytes = 4096, kSkew = 17 * kCacheLine;
  return RoundUp(used, kPageBytes) + kSkew;
}

// Planes of equal size, one after another, which are read side by side.
struct Extent {
  const uint8_t* data;
  Index size;  // that each one uses
  Index planes;
};

struct Machine {
  const Kernels& kernels;
  // Runs task(0) to task(count - 1), in any order and on any threads. Neighbours mostly share a thread.
  std::function<void(Index count, const Task& task)> run;
  // A hint that the next run reads these weights, each task a piece, in order.
  std::function<void(Extent weights)> will_read = [](Extent /*weights*/) {};

  // For about a microsecond of work on each row, which is also what it costs to fork and join.
  template <typename Work>
  void ForEachRow(Index rows, const Work& work) const {
    constexpr Index kMostRowsAlone = 2, kMostTasks = 256;
    const Index tasks = rows <= kMostRowsAlone ? 1 : std::min(rows, kMostTasks);
    const auto task = [&](Index number) {
      for (Index row = rows * number / tasks, end = rows * (number + 1) / tasks; row < end; ++row) work(row);
    };
    tasks == 1 ? task(0) : run(tasks, task);
  }
};

}  // namespace qwen
