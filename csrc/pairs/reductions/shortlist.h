// What the search for neighbors keeps of the pairs that it has met.
#pragma once

#include <bit>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/simd.h"

namespace pairkit {

template <class T>
struct Candidate {
  T screened;  // the tile's value, whose rounding depends on the tile; inf in place of NaN
  T exact;     // the value of the pair alone, once it has been rescored
  int64_t index;

  // By value, with NaN last, and then by index.
  bool operator<(const Candidate& other) const {
    if (exact < other.exact) return true;
    if (exact > other.exact) return false;
    const bool missing = exact != exact, other_missing = other.exact != other.exact;
    return missing == other_missing ? index < other.index : other_missing;
  }
};

// The k least values so far, in order, for each column of a panel. A vector of columns takes a row with no
// branch, which beats any heap while k is small.
template <class T>
class Ladder {
  using V = Vec<T>;

 public:
  static constexpr int64_t kMostRungs = 32;

  void reset(int columns, int k) {
    k_ = k;
    std::fill_n(rungs_.reserve(columns * k), columns * k, kInfinity<T>);
  }

  // For the columns from `first` on. No value may be NaN.
  PK_INLINE void insert(int first, V values) {
    T* rung = rungs_.data() + first * k_;
    V displaced = values;
    for (const T* end = rung + k_ * kLanes<T>; rung < end; rung += kLanes<T>) {
      const V held = load(rung);
      store(rung, lesser(held, displaced));
      displaced = greater(held, values);
    }
  }
  V kth(int first) const { return load(rungs_.data() + first * k_ + (k_ - 1) * kLanes<T>); }

 private:
  int k_ = 0;
  Buffer<T> rungs_;
};

// One query's candidates: every one whose screened value may be within rounding error of the k-th least.
template <class T>
class Shortlist {
 public:
  void reset(int64_t k) {
    k_ = k;
    candidates_.clear();
  }

  void add(T screened, int64_t index) { candidates_.push_back({screened, 0, index}); }

  bool is_full() const { return int64_t(candidates_.size()) >= 2 * k_ + kSpare; }
  // After a drop: whether so many are left that it would soon be full again.
  bool is_crowded() const { return int64_t(candidates_.size()) > (3 * k_ + kSpare) / 2; }

  // A screened value with k candidates at or below it, and not many more; inf if there are too few. It bisects
  // the bit patterns, counting by vectors, which is several times faster than selection.
  T bound(Buffer<T>& scratch) const {
    using B = Bits<Vec<T>>;
    using Pattern = Lane<B>;
    const int64_t size = candidates_.size();
    if (size < k_) return kInfinity<T>;
    T* values = scratch.reserve(size + kLanes<T>);
    Pattern low = std::numeric_limits<Pattern>::max(), high = 0;
    for (int64_t i = 0; i < size; ++i) {
      const auto pattern = std::bit_cast<Pattern>(std::abs(values[i] = candidates_[i].screened));
      low = std::min(low, pattern), high = std::max(high, pattern);
    }
    store(values + size, splat(kInfinity<T>));
    while (low < high) {
      const Pattern middle = low + (high - low) / 2;
      B below{};
      for (int64_t i = 0; i < size; i += kLanes<T>) below -= load(values + i) <= std::bit_cast<T>(middle);
      const int64_t count = sum_lanes(below);
      if (count >= k_ && count <= k_ + k_ / 16) return std::bit_cast<T>(middle);
      count < k_ ? low = middle + 1 : high = middle;
    }
    return std::bit_cast<T>(high);
  }

  void drop_above(T limit) {
    Candidate<T>* kept = candidates_.data();
    for (const Candidate<T> candidate : candidates_) {
      *kept = candidate;
      kept += candidate.screened <= limit;
    }
    candidates_.resize(kept - candidates_.data());
  }

  // Sorts the list if it is just k long, and each screened value is beyond limit() of every lower one.
  template <class Limit>
  bool sort_if_distinct(Limit limit) {
    if (int64_t(candidates_.size()) != k_ || k_ > kMostDistinct) return false;
    Candidate<T> sorted[kMostDistinct];
    for (const Candidate<T>& candidate : candidates_) {
      const T own_limit = limit(candidate.screened);
      int lower = 0, within = 0;
      for (const Candidate<T>& other : candidates_) {
        lower += other.screened < candidate.screened;
        within += other.screened <= own_limit;
      }
      if (within != lower + 1) return false;
      sorted[lower] = candidate;
    }
    std::copy_n(sorted, k_, candidates_.begin());
    return true;
  }

  // Both need the exact values.
  void keep_best() {
    if (int64_t(candidates_.size()) <= k_) return;
    std::nth_element(candidates_.begin(), candidates_.begin() + k_, candidates_.end());
    candidates_.resize(k_);
  }
  void sort() { std::sort(candidates_.begin(), candidates_.end()); }

  std::span<Candidate<T>> candidates() { return candidates_; }

 private:
  static constexpr int64_t kSpare = 16;
  // Longer lists nearly always have a close pair.
  static constexpr int64_t kMostDistinct = 24;

  int64_t k_ = 0;
  std::vector<Candidate<T>> candidates_;
};

}  // namespace pairkit
