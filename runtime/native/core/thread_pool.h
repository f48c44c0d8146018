// Threads for steps that fork and join every few microseconds.
//
// Each thread has a share of a region's tasks, in one run, so that its reads are unbroken streams. One that has
// finished takes from the ends of the others' shares. A region is over when its tasks are, so nobody waits for a thread
// that is asleep or has no core. benchmarks/many_cores.py replays this schedule.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/common.h"
#include "core/read_ahead.h"

namespace qwen {

// For one caller at a time, which is one of the threads.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): it parts what different threads write
class ThreadPool {
 public:
  // A thread that finds no work for `patience` goes to sleep.
  ThreadPool(Index threads, std::chrono::microseconds patience);
  ~ThreadPool() { Stop(); }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  void Run(Index count, const Task& task);  // which must not throw
  void WillRead(Extent weights) { read_ahead_.Note(weights); }

  [[nodiscard]] Index threads() const { return static_cast<Index>(shares_.size()); }
  [[nodiscard]] std::chrono::microseconds patience() const { return patience_; }

 private:
  static constexpr size_t kApart = 2 * kCacheLine;  // lines are fetched in pairs

  struct alignas(uint64_t) Tasks {
    uint32_t begin, end;
  };
  struct alignas(kApart) Share {
    std::atomic<Tasks> left{Tasks{}};
  };

  void Serve(Index thread);
  void Work(Index thread);
  void Sleep(uint64_t last_region);
  void Announce();
  void Stop();

  const std::chrono::microseconds patience_;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(kApart) std::atomic<uint64_t> region_{0};  // counts them
  const Task* task_ = nullptr;                       // only for a thread that holds one of the tasks
  std::atomic<bool> stopping_{false};
  std::atomic<Index> sleepers_{0};
  alignas(kApart) std::atomic<Index> unfinished_{0};
  alignas(kApart) ReadAhead read_ahead_;
  ReadAhead::Cursor callers_cursor_;
  std::mutex sleeping_;
  std::condition_variable alarm_;
};

}  // namespace qwen
