// One query's candidates: every one whose screened value is within rounding error of the k-th least so far.
#pragma once

#include <span>
#include <vector>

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

template <class T>
class Shortlist {
 public:
  void reset(int64_t k) {
    k_ = k;
    least_.clear();
    candidates_.clear();
  }

  // The k-th least screened value, or inf until there are k.
  T kth() const { return int64_t(least_.size()) < k_ ? kInfinity<T> : least_[0]; }

  void add(T screened, int64_t index) {
    candidates_.push_back({screened, 0, index});
    if (int64_t(least_.size()) < k_) {
      least_.push_back(screened);
      if (int64_t(least_.size()) == k_) std::make_heap(least_.begin(), least_.end());
    } else if (screened < least_[0]) {
      replace_top(screened);
    }
  }

  bool is_full() const { return int64_t(candidates_.size()) >= 3 * k_ + kSpare; }
  // After a drop: whether so many are left that it would soon be full again.
  bool is_crowded() const { return int64_t(candidates_.size()) > 2 * k_ + kSpare / 2; }

  void drop_above(T limit) {
    Candidate<T>* kept = candidates_.data();
    for (const Candidate<T>& candidate : candidates_) {
      *kept = candidate;
      kept += kept->screened <= limit;
    }
    candidates_.resize(kept - candidates_.data());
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

  // One pass down the heap, where pop_heap and push_heap would take two.
  void replace_top(T value) {
    T* heap = least_.data();
    int64_t at = 0;
    for (int64_t child = 1; child < k_; at = child, child = 2 * at + 1) {
      child += heap[std::min(child + 1, k_ - 1)] > heap[child];
      if (heap[child] <= value) break;
      heap[at] = heap[child];
    }
    heap[at] = value;
  }

  int64_t k_ = 0;
  std::vector<T> least_;  // a max-heap of the k least screened values
  std::vector<Candidate<T>> candidates_;
};

}  // namespace pairkit
