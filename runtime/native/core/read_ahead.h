// Keeps memory busy between two products: a thread that waits fetches the start of its share of the next matrix.
//
// An operator does not know the graph. But every step reads the matrices in one order, so the next is whichever
// followed this one the last time. The addresses are only prefetched, so a stale one does no harm.
#pragma once

#include <algorithm>
#include <atomic>
#include <unordered_map>

#include "core/common.h"

namespace qwen {

class ReadAhead {
 public:
  // How far one thread has come.
  struct Cursor {
    const uint8_t* matrix = nullptr;
    Index fetched = 0;  // of each plane
  };

  // One thread calls this, just before the weights are read.
  void Note(Extent weights) {
    *after_latest_ = weights;
    after_latest_ = &after_[weights.data];
    next_size_.store(after_latest_->size, std::memory_order_relaxed);
    next_planes_.store(after_latest_->planes, std::memory_order_relaxed);
    next_data_.store(after_latest_->data, std::memory_order_relaxed);
  }

  // Fetches a little more. False if there is no more to fetch.
  bool Fetch(Index thread, Index threads, Cursor& cursor) const {
    const uint8_t* matrix = next_data_.load(std::memory_order_relaxed);
    const Index size = next_size_.load(std::memory_order_relaxed), share = size / threads;
    const Index planes = next_planes_.load(std::memory_order_relaxed);
    if (cursor.matrix != matrix) cursor = {matrix, 0};
    if (matrix == nullptr || cursor.fetched >= std::min(share, kMostBytes / planes)) return false;
    for (const Index end = cursor.fetched + kBytesAtOnce / planes; cursor.fetched < end; cursor.fetched += kCacheLine) {
      for (Index plane = 0; plane < planes; ++plane)
        __builtin_prefetch(matrix + plane * PlaneBytes(size) + thread * share + cursor.fetched, 0, kToSecondCache);
    }
    return true;
  }

 private:
  static constexpr Index kBytesAtOnce = 1024, kMostBytes = 256 << 10;  // half of a small second cache

  std::atomic<const uint8_t*> next_data_{nullptr};
  std::atomic<Index> next_size_{0}, next_planes_{1};
  alignas(kCacheLine) std::unordered_map<const uint8_t*, Extent> after_;
  Extent* after_latest_ = &after_[nullptr];
};

}  // namespace qwen
