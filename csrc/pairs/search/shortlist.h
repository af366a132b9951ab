// One query's candidates: rows whose keys are known to lie between bounds, and rows that have been measured.
#pragma once

#include <span>
#include <vector>

#include "base/simd.h"

namespace pairkit {

// With the value of the pair alone, which is never NaN.
template <class T>
struct Measured {
  T value;
  int64_t row;

  bool operator<(const Measured& other) const { return value != other.value ? value < other.value : row < other.row; }
};

template <class T>
struct Shortlist {
  struct Candidate {
    T lower, upper;
    int64_t row;
  };
  // Longer lists of upper bounds cost more to keep in order than their prompt limits save.
  static constexpr int64_t kMostSorted = 256;

  std::vector<Candidate> pending;
  std::vector<Measured<T>> best;  // in no order
  int64_t full_at = 0;

  void clear() { pending.clear(), best.clear(), uppers_.clear(), full_at = 0; }

  // Returns the k-th least upper bound so far, unless an earlier call gave a lower one.
  T note_upper(T upper, int64_t k) {
    if (k == 1) return upper;
    if (uppers_.empty()) {
      uppers_.assign(1 + round_up(k, kLanes<T>), kInfinity<T>);
      uppers_[0] = -kInfinity<T>;
    }
    T* sorted = uppers_.data() + 1;
    for (int64_t i = round_up(k, kLanes<T>) - kLanes<T>; i >= 0; i -= kLanes<T>) {
      store(sorted + i, greater(load(sorted + i - 1), lesser(load(sorted + i), splat(upper))));
    }
    return sorted[k - 1];
  }
  // The same, of those that are pending, if they are enough.
  T select_upper(int64_t k) {
    if (std::ssize(pending) < k) return kInfinity<T>;
    std::ranges::nth_element(pending, pending.begin() + (k - 1), {}, &Candidate::upper);
    return pending[k - 1].upper;
  }

  void drop_above(T limit) {
    Candidate* kept = pending.data();
    for (const Candidate candidate : pending) {
      *kept = candidate;
      kept += candidate.lower <= limit;
    }
    pending.resize(kept - pending.data());
  }

  // Returns the k-th value, or inf.
  T keep_best(int64_t k) {
    if (std::ssize(best) < k) return kInfinity<T>;
    std::nth_element(best.begin(), best.begin() + (k - 1), best.end());
    best.resize(k);
    return best.back().value;
  }

 private:
  std::vector<T> uppers_;
};

}  // namespace pairkit
