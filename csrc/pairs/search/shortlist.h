// One query's candidates: rows whose keys are known to lie between bounds, and rows that have been measured.
#pragma once

#include <span>
#include <vector>

#include "base/array.h"
#include "base/buffer.h"
#include "pairs/search/pivot.h"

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

    Candidate() = default;
    Candidate(T lower, T upper, int64_t row) : lower(lower), upper(upper), row(row) {}
  };
  // Longer lists of upper bounds cost more to keep in order than their prompt limits save.
  static constexpr int64_t kMostSorted = 40;

  std::vector<Candidate> pending;
  std::vector<Measured<T>> best;  // in order, after keep_best()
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
  // At least k of those that are pending have upper bounds at or below this.
  T select_upper(int64_t k, Buffer<T>& scratch) const {
    const int64_t count = std::ssize(pending);
    if (count <= k) return kInfinity<T>;
    T *uppers = scratch.reserve(count + kLanes<T>), low = kInfinity<T>, high = -low;
    for (int64_t i = 0; i < count; ++i) {
      uppers[i] = pending[i].upper, low = std::min(low, uppers[i]), high = std::max(high, uppers[i]);
    }
    store(uppers + count, splat(std::numeric_limits<T>::quiet_NaN()));
    return find_pivot(uppers, count, k, low, high);
  }

  void drop_above(T limit) {
    Candidate* kept = pending.data();
    for (const Candidate candidate : pending) {
      *kept = candidate;
      kept += candidate.lower <= limit;
    }
    pending.resize(kept - pending.data());
  }

  // Sorts them, and returns the k-th value, or inf.
  T keep_best(int64_t k, Buffer<T>& scratch, std::vector<Measured<T>>& spare) {
    if (std::ssize(best) > kMostCounted || !sort_by_counting(scratch, spare)) {
      const auto end = best.begin() + std::min<int64_t>(std::ssize(best), k);
      std::nth_element(best.begin(), end, best.end());
      std::sort(best.begin(), end);
    }
    if (std::ssize(best) < k) return kInfinity<T>;
    best.resize(k);
    return best.back().value;
  }

 private:
  static constexpr int64_t kMostCounted = 128 * kLanes<T>;

  // A value's place is the number below it. That takes no branch, and so beats comparisons until the square tells.
  // Returns false if too many tie.
  bool sort_by_counting(Buffer<T>& scratch, std::vector<Measured<T>>& sorted) {
    const int64_t count = std::ssize(best);
    T* values = scratch.reserve(count + kLanes<T>);
    for (int64_t i = 0; i < count; ++i) values[i] = best[i].value;
    store(values + count, Vec<T>{});
    sorted.assign(count, {0, -1});
    for (int64_t first = 0, steps_left = 8 * count; first < count; first += kLanes<T>) {
      const Vec<T> own = load(values + first);
      Bits<Vec<T>> below{};
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) below -= values[i] < own;
      for (int lane = 0; lane < std::min<int64_t>(kLanes<T>, count - first); ++lane) {
        Measured<T> moving = best[first + lane], *place = &sorted[below[lane]];
        for (; place->row >= 0; ++place, --steps_left) {
          if (moving.row < place->row) std::swap(moving, *place);
        }
        *place = moving;
      }
      if (steps_left < 0) return false;
    }
    best.swap(sorted);
    return true;
  }

  std::vector<T> uppers_;
};

}  // namespace pairkit
