// Sets of the items drawn so far. Drawing with replacement and dropping the repeats is exactly successive
// sampling without replacement, whatever the weights.
#pragma once

#include <bit>

#include "sampling/workers.h"

namespace pairkit::sampling {

// One bit for each item of the population.
class SeenBits {
 public:
  void reset(int64_t population) {
    const int64_t count = ceil_div(population, 64);
    words_ = count == 1 ? &only_word_ : reserve_large(buffer_, count);
    std::fill_n(words_, count, 0);
  }
  const uint64_t* place(uint64_t item) const { return words_ + item / 64; }
  bool contains(uint64_t item) const { return *place(item) >> item % 64 & 1; }
  bool insert(uint64_t item) {
    const bool fresh = !contains(item);
    words_[item / 64] |= uint64_t{1} << item % 64;
    return fresh;
  }

 private:
  Buffer<uint64_t> buffer_;
  uint64_t only_word_, *words_ = nullptr;
};

// An open-addressed table, for uniform items of a far larger population: their low bits are already a hash.
class SeenTable {
 public:
  SeenTable(int64_t capacity, Workers workers) : mask_(std::bit_ceil(uint64_t(capacity) * 5 / 2) - 1) {
    slots_ = reserve_large(buffer_, mask_ + 1);
    workers.for_ranges(mask_ + 1, 1 << 18,
                       [&](int64_t begin, int64_t end) { std::fill(slots_ + begin, slots_ + end, kEmpty); });
  }
  const uint64_t* place(uint64_t item) const { return slots_ + (item & mask_); }
  bool insert(uint64_t item) {
    for (uint64_t slot = item & mask_;; slot = (slot + 1) & mask_) {
      if (slots_[slot] == kEmpty) return slots_[slot] = item, true;
      if (slots_[slot] == item) return false;
    }
  }

 private:
  static constexpr uint64_t kEmpty = ~uint64_t{0};
  Buffer<uint64_t> buffer_;
  uint64_t mask_, *slots_;
};

// Appends the draws not seen before to out[0, taken), up to `wanted` in all, and returns the new length.
template <class Seen>
int64_t append_unseen(Seen& seen, const int64_t* draws, int64_t count, int64_t* out, int64_t taken, int64_t wanted) {
  constexpr int kAhead = 24;
  for (int64_t i = 0; i < count && taken < wanted; ++i) {
    if (i + kAhead < count) __builtin_prefetch(seen.place(draws[i + kAhead]));
    const int64_t item = out[taken] = draws[i];
    taken += seen.insert(item);
  }
  return taken;
}

}  // namespace pairkit::sampling
