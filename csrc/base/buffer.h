// Uninitialised scratch memory, aligned to cache lines.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/scratch.h"

namespace pairkit {

template <class T>
class Buffer {
 public:
  Buffer() = default;
  // A copy is for another thread, which needs scratch of its own, and starts with none.
  Buffer(const Buffer&) {}
  Buffer(Buffer&&) = default;
  Buffer& operator=(Buffer&&) = default;

  // Room for `count` elements. Growing discards the contents.
  T* reserve(int64_t count) {
    if (count > capacity_) grow(count);
    return data_;
  }
  T* zeroed(int64_t count) { return static_cast<T*>(std::memset(reserve(count), 0, count * sizeof(T))); }
  T* data() const { return data_; }

 private:
  static constexpr uintptr_t kLine = 64;

  // Inlined at its hundreds of callers, it would add seconds to the build.
  __attribute__((noinline)) void grow(int64_t count) {
    // Aligned by hand: aligned_alloc costs several times malloc, which small calls notice.
    memory_ = take_scratch(count * sizeof(T) + kLine);
    data_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_.get()) + kLine - 1) & ~(kLine - 1));
    capacity_ = count;
  }

  Scratch memory_;
  T* data_ = nullptr;
  int64_t capacity_ = -1;
};

}  // namespace pairkit
