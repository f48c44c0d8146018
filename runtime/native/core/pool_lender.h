// The process's thread pools, lent for one call at a time. Sessions that take turns use the same threads, and
// sessions that run at once have their own. A forked child starts new ones.
#pragma once

#include <memory>

#include "core/thread_pool.h"

namespace qwen {

// The threads end with the last of these, since the library may then be unloaded.
class PoolLender {
 public:
  struct GiveBack {
    void operator()(ThreadPool* pool) const;
  };
  using Loan = std::unique_ptr<ThreadPool, GiveBack>;

  PoolLender(Index threads, std::chrono::microseconds patience);
  ~PoolLender();
  PoolLender(const PoolLender&) = delete;
  PoolLender& operator=(const PoolLender&) = delete;

  [[nodiscard]] Loan Lend() const;

 private:
  Index threads_;
  std::chrono::microseconds patience_;
};

}  // namespace qwen
