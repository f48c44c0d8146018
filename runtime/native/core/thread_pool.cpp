#include "core/thread_pool.h"

namespace qwen {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gaps within a step. After it, the awaited thread may be one that needs this core.
constexpr std::chrono::microseconds kSelfishWait{30};

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// False if the patience ran out first. The wait is spent on `chore` for as long as that returns true.
template <typename Ready, typename Chore>
bool SpinUntil(const Ready& ready, const Chore& chore, Clock::duration patience) {
  while (!ready() && chore()) continue;
  if (ready()) return true;
  for (const auto start = Clock::now(); !ready();) {
    const auto waited = Clock::now() - start;
    if (waited >= patience) return false;
    waited < kSelfishWait ? Pause() : std::this_thread::yield();
  }
  return true;
}

}  // namespace

ThreadPool::ThreadPool(Index threads, std::chrono::microseconds patience) : patience_(patience), shares_(threads) {
  try {
    for (Index thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { Serve(thread); });
  } catch (...) {
    Stop();
    throw;
  }
}

void ThreadPool::Run(Index count, const Task& task) {
  Require(count <= UINT32_MAX, "a step has too many tasks: {}", count);
  task_ = &task;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto start = [&](Index thread) { return static_cast<uint32_t>(DivideUp(count * thread, threads())); };
  for (Index thread = 0; thread < threads(); ++thread)
    shares_[thread].left.store({start(thread), start(thread + 1)}, std::memory_order_release);
  Announce();
  Work(0);
  SpinUntil([&] { return unfinished_.load(std::memory_order_acquire) == 0; },
            [&] { return read_ahead_.Fetch(0, threads(), callers_cursor_); }, Clock::duration::max());
}

void ThreadPool::Serve(Index thread) {
  ReadAhead::Cursor cursor;
  for (uint64_t region = 0; !stopping_;) {
    const auto begun = [&] { return region_.load(std::memory_order_acquire) != region; };
    if (!SpinUntil(
            begun, [&] { return read_ahead_.Fetch(thread, threads(), cursor); }, patience_))
      Sleep(region);
    region = region_;
    Work(thread);
  }
}

void ThreadPool::Work(Index thread) {
  Index done = 0;
  for (Index turn = 0; turn < threads(); ++turn) {
    std::atomic<Tasks>& share = shares_[(thread + turn) % threads()].left;
    for (Tasks left = share.load(); left.begin < left.end;) {
      // Its own from the front, and another's from the back. The bites shrink, so that all end together.
      const auto bite = static_cast<uint32_t>(DivideUp(left.end - left.begin, 2 * threads()));
      const uint32_t cut = turn == 0 ? left.begin + bite : left.end - bite;
      const Tasks front{left.begin, cut}, back{cut, left.end}, taken = turn == 0 ? front : back;
      if (!share.compare_exchange_weak(left, turn == 0 ? back : front)) continue;
      for (Index number = taken.begin; number < taken.end; ++number, ++done) (*task_)(number);
      left = share.load();
    }
  }
  if (done > 0) unfinished_ -= done;
}

void ThreadPool::Sleep(uint64_t last_region) {
  std::unique_lock lock(sleeping_);
  ++sleepers_;
  alarm_.wait(lock, [&] { return region_ != last_region; });
  --sleepers_;
}

void ThreadPool::Announce() {
  ++region_;
  if (sleepers_ == 0) return;
  const std::lock_guard lock(sleeping_);
  alarm_.notify_all();
}

void ThreadPool::Stop() {
  stopping_ = true;
  Announce();
  for (std::thread& worker : workers_) worker.join();
}

}  // namespace qwen
