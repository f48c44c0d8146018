// The weights' file, the memory that they are repacked into, and scratch space.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/common.h"

namespace qwen {

constexpr Index kAbsent = -1;  // as an offset

inline void Prefetch(const float* values, Index count) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values);
  for (Index at = 0; at < count * Index{sizeof(float)}; at += kCacheLine)
    __builtin_prefetch(bytes + at, 0, kToSecondCache);
}

// The bytes of the data file, or of a single-file export. Offsets need not be aligned.
class WeightFile {
 public:
  WeightFile(const uint8_t* data, Index size, bool mapped) : data_(data), size_(size), mapped_(mapped) {}

  [[nodiscard]] const uint8_t* Bytes(Index offset, Index length) const;
  [[nodiscard]] std::vector<float> Floats(Index offset, Index count) const;  // none if the offset is kAbsent
  // Of a matrix that the file has as [rows][columns].
  [[nodiscard]] std::vector<float> TransposedFloats(Index offset, Index rows, Index columns) const;
  // If the file is mapped, lets these bytes leave the process's memory, so that weights are not held twice.
  void Release(const uint8_t* start, Index length) const;

 private:
  const uint8_t* data_;
  Index size_;
  bool mapped_;
};

// Zeroed, aligned to a cache line, and in huge pages where the system has them.
class Buffer {
 public:
  explicit Buffer(Index size);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  [[nodiscard]] uint8_t* data() const { return data_; }

 private:
  uint8_t* data_ = nullptr;
  Index size_;
};

// Space that only grows, aligned to a cache line and not cleared. A thread_local one outlives the session.
template <typename Value>
class Scratch {
 public:
  Value* Take(Index count) {
    const auto lines = static_cast<size_t>(DivideUp(count * static_cast<Index>(sizeof(Value)), kCacheLine));
    if (size_ < lines) {
      lines_.reset(new Line[lines]);  // NOLINT(modernize-make-unique): that would clear it
      size_ = lines;
    }
    return reinterpret_cast<Value*>(lines_.get());
  }

 private:
  struct alignas(kCacheLine) Line {
    uint8_t bytes[kCacheLine];
  };
  std::unique_ptr<Line[]> lines_;
  size_t size_ = 0;
};

}  // namespace qwen
