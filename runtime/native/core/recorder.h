// When each parallel region and each of its tasks began and ended, for benchmarks/many_cores.py.
#pragma once

#include <chrono>
#include <deque>
#include <fstream>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/common.h"

namespace qwen {

// When it is freed, it adds a line for each region to the file: the label, then the begin and end of its own
// preparations, of the region and of each task, in nanoseconds of the monotonic clock.
class Recorder {
 public:
  Recorder(std::string path, std::string label) : path_(std::move(path)), label_(std::move(label)) {
    if (!std::ofstream(path_, std::ios::app)) throw std::invalid_argument("cannot write a record to " + path_);
  }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  ~Recorder() {
    std::ofstream file(path_, std::ios::app);
    for (const std::vector<Interval>& region : regions_) {
      file << label_;
      for (const Interval& interval : region) file << ' ' << interval.begin << ' ' << interval.end;
      file << '\n';
    }
  }

  Machine Watching(const Machine& machine) {
    const auto run = [this, &machine](Index count, const Task& task) { Record(machine, count, task); };
    return {machine.kernels, run, machine.will_read};
  }

 private:
  struct Interval {
    int64_t begin, end;
  };

  template <typename Work>
  static Interval Time(const Work& work) {
    const auto now = [] {
      return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
    };
    const int64_t begin = now();
    work();
    return {begin, now()};
  }

  void Record(const Machine& machine, Index count, const Task& task) {
    Interval* line = nullptr;
    const Interval preparations = Time([&] {
      const std::lock_guard lock(mutex_);
      line = regions_.emplace_back(2 + count).data();
    });
    const Task timed = [&](Index number) { line[2 + number] = Time([&] { task(number); }); };
    line[0] = preparations;
    line[1] = Time([&] { machine.run(count, timed); });
  }

  std::string path_, label_;
  std::mutex mutex_;
  std::deque<std::vector<Interval>> regions_;
};

}  // namespace qwen
