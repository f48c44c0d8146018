// What every operator is given, and how it refuses bad input.
#pragma once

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

struct Machine {
  const Kernels& kernels;
  // Runs task(0) to task(count - 1), in any order and on any threads. Neighbours mostly share a thread.
  std::function<void(Index count, const Task& task)> run;

  // For cheap work on each row: a few rows are not worth waking a thread for.
  template <typename Work>
  void ForEachRow(Index rows, const Work& work) const {
    constexpr Index kRowsPerTask = 16;
    const auto task = [&](Index number) {
      for (Index row = number * kRowsPerTask; row < rows && row < (number + 1) * kRowsPerTask; ++row) work(row);
    };
    rows <= kRowsPerTask ? task(0) : run(DivideUp(rows, kRowsPerTask), task);
  }
};

}  // namespace qwen
