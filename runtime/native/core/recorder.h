// When each parallel region and each of its tasks began and ended, for benchmarks/many_cores.py.
#pragma once

#include <chrono>
#include <fstream>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/memory.h"

namespace qwen {

// When it is freed, it adds a line for each region to the file: the label, the begin and end of the region and then of
// each task, and last when the recorder's own work was over. All are nanoseconds of the monotonic clock.
class Recorder {
 public:
  Recorder(std::string path, std::string label) : path_(std::move(path)), label_(std::move(label)) {
    if (!std::ofstream(path_, std::ios::app)) throw std::invalid_argument("cannot write a record to " + path_);
  }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  ~Recorder() {
    std::ofstream file(path_, std::ios::app);
    for (auto time = times_.begin(); time != times_.end(); ++time) {
      file << label_;
      for (; *time != kEndOfLine; ++time) file << ' ' << *time;
      file << '\n';
    }
  }

  Machine Watching(const Machine& machine) {
    const auto run = [this, &machine](Index count, const Task& task) { Record(machine, count, task); };
    return {machine.kernels, run, machine.will_read};
  }

 private:
  static constexpr int64_t kEndOfLine = -1;

  static int64_t Now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

  // It seldom allocates, or the operators' own allocations would keep meeting new pages.
  void Record(const Machine& machine, Index count, const Task& task) {
    thread_local Scratch<int64_t> space;
    const Index length = 2 * (1 + count) + 2;
    int64_t* line = space.Take(length);
    line[0] = Now();
    machine.run(count, [line, &task](Index number) {
      line[2 + 2 * number] = Now();
      task(number);
      line[3 + 2 * number] = Now();
    });
    line[1] = Now();
    line[length - 1] = kEndOfLine;
    const std::lock_guard lock(mutex_);
    times_.insert(times_.end(), line, line + length);
    times_[times_.size() - 2] = Now();
  }

  std::string path_, label_;
  std::mutex mutex_;
  std::vector<int64_t> times_;
};

}  // namespace qwen
