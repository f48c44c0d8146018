#include "core/memory.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <cstring>
#include <new>

namespace qwen {

const uint8_t* WeightFile::Bytes(Index offset, Index length) const {
  Require(offset >= 0 && offset <= size_ && length <= size_ - offset,
          "a weight of {} bytes at offset {} lies outside the data file, which has {}", length, offset, size_);
  return data_ + offset;
}

std::vector<float> WeightFile::Floats(Index offset, Index count) const {
  if (offset == kAbsent) return {};
  const Index length = count * static_cast<Index>(sizeof(float));
  const uint8_t* source = Bytes(offset, length);
  std::vector<float> values(count);
  std::memcpy(values.data(), source, length);
  Release(source, length);
  return values;
}

std::vector<float> WeightFile::TransposedFloats(Index offset, Index rows, Index columns) const {
  const std::vector<float> stored = Floats(offset, rows * columns);
  std::vector<float> values(stored.size());
  for (Index at = 0; at < static_cast<Index>(stored.size()); ++at)
    values[at % columns * rows + at / columns] = stored[at];
  return values;
}

// A mapping is whole pages, and any of them that is needed again is just mapped again.
void WeightFile::Release(const uint8_t* start, Index length) const {
  if (!mapped_) return;
#if defined(_WIN32)
  VirtualUnlock(const_cast<uint8_t*>(start), length);  // pages that were never locked leave the working set
#else
  const auto before = static_cast<Index>(reinterpret_cast<uintptr_t>(start) % getpagesize());
  madvise(const_cast<uint8_t*>(start) - before, length + before, MADV_DONTNEED);
#endif
}

#if defined(__SANITIZE_ADDRESS__)  // which watches the heap alone

Buffer::Buffer(Index size) : data_(new (std::align_val_t{kCacheLine}) uint8_t[size]()), size_(size) {}
Buffer::~Buffer() { operator delete[](data_, std::align_val_t{kCacheLine}); }

#elif defined(_WIN32)  // whose large pages need a privilege that users do not have

Buffer::Buffer(Index size)
    : data_(static_cast<uint8_t*>(VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE))), size_(size) {
  if (data_ == nullptr) throw std::bad_alloc();
}

Buffer::~Buffer() { VirtualFree(data_, 0, MEM_RELEASE); }

#else

// All of a model's buffers are made before any is touched. Neighbouring mappings merge, so small ones get huge pages
// too.
Buffer::Buffer(Index size) : size_(size) {
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(mapping);
#if defined(MADV_HUGEPAGE)
  madvise(mapping, size, MADV_HUGEPAGE);
#endif
}

Buffer::~Buffer() { munmap(data_, size_); }

#endif

}  // namespace qwen
