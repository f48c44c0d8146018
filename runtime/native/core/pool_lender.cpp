#include "core/pool_lender.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include <algorithm>

namespace qwen {
namespace {

struct Shelf {
  std::mutex mutex;
  std::vector<ThreadPool*> idle;  // the latest last
  Index lenders = 0;
};

// Never freed: a session may still be running while the process exits.
Shelf& TheShelf() {
  static Shelf* const shelf = [] {
#if !defined(_WIN32)  // which has no fork
    const auto in_child = [] {
      TheShelf().idle.clear();  // freeing them would wait for threads that the child does not have
      TheShelf().mutex.unlock();
    };
    pthread_atfork([] { TheShelf().mutex.lock(); }, [] { TheShelf().mutex.unlock(); }, in_child);
#endif
    return new Shelf;
  }();
  return *shelf;
}

}  // namespace

PoolLender::PoolLender(Index threads, std::chrono::microseconds patience) : threads_(threads), patience_(patience) {
  const std::lock_guard lock(TheShelf().mutex);
  ++TheShelf().lenders;
}

PoolLender::~PoolLender() {
  Shelf& shelf = TheShelf();
  const std::lock_guard lock(shelf.mutex);
  if (--shelf.lenders > 0) return;
  for (const ThreadPool* pool : shelf.idle) delete pool;
  shelf.idle.clear();
}

PoolLender::Loan PoolLender::Lend() const {
  Shelf& shelf = TheShelf();
  const std::lock_guard lock(shelf.mutex);
  const auto found = std::find_if(shelf.idle.rbegin(), shelf.idle.rend(), [this](const ThreadPool* pool) {
    return pool->threads() == threads_ && pool->patience() == patience_;
  });
  if (found == shelf.idle.rend()) return Loan(new ThreadPool(threads_, patience_));
  Loan loan(*found);
  shelf.idle.erase(std::next(found).base());
  return loan;
}

void PoolLender::GiveBack::operator()(ThreadPool* pool) const {
  const std::lock_guard lock(TheShelf().mutex);
  TheShelf().idle.push_back(pool);
}

}  // namespace qwen
