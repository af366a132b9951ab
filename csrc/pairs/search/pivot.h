// Selects by counting, for the cuts of a tree and of a long list.
#pragma once

#include <vector>

#include "base/simd.h"

namespace pairkit {

// A value with at most `wanted` of the keys below it, and at least so many at or below it. They lie in [low, high], and
// NaN fills their last vector. Counting by vectors is several times faster than selection.
template <class T>
T find_pivot(const T* keys, int64_t count, int64_t wanted, T low, T high) {
  using V = Vec<T>;
  int64_t below = 0, within = count;
  for (int pass = 0; low < high; ++pass) {
    if (pass == 32) {
      std::vector<T> copy(keys, keys + count);
      std::nth_element(copy.begin(), copy.begin() + wanted, copy.end());
      return copy[wanted];
    }
    // Interpolation suits even keys, and halving is safe for any.
    T guess = low + (high - low) * (pass % 4 == 3 ? T(0.5) : T(wanted - below) / T(within - below));
    if (!(low < guess && guess <= high)) guess = high;
    Bits<V> less{};
    V before = splat(low), after = splat(high);
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      const V key = load(keys + i);
      const Bits<V> is_less = key < guess;
      less -= is_less;
      before = greater(is_less ? key : splat(low), before);
      after = lesser(is_less ? splat(high) : key, after);
    }
    const int64_t found = sum_lanes(less);
    if (found == wanted) return guess;
    if (found < wanted) {
      below = found, low = fold_lanes(after, [](V a, V b) { return lesser(a, b); });
    } else {
      within = found, high = fold_lanes(before, [](V a, V b) { return greater(a, b); });
    }
  }
  return low;
}

}  // namespace pairkit
