// A point over its length, at any scale. Equal points give equal bits.
#pragma once

#include "pairs/ahead.h"

namespace pairkit {

// The direction is the point times 2^exponent, times `inverse`.
template <class T>
struct Shrinkage {
  T inverse;
  int exponent;

  void apply(int64_t d, T* values) const {
#pragma omp simd
    for (int64_t k = 0; k < d; ++k) values[k] *= inverse;
    for (int64_t k = 0; k < d && exponent; ++k) values[k] = std::ldexp(values[k], exponent);
  }
};

// To within 4 eps, at any width. It requests the memory that lies `ahead` bytes on.
template <class T>
PK_INLINE T squared_length(const T* point, int64_t d, int64_t ahead = 0) {
  constexpr int lanes = kLanes<T>, group = 8 * lanes;
  Vec<T> total{}, carry{};
  // Each addition's error is recovered off the critical path, which Kahan's form would lengthen.
  const auto add = [&](Vec<T> squares) {
    const Vec<T> next = total + squares;
    carry += lesser(total, squares) - (next - greater(total, squares));
    total = next;
  };
  int64_t k = 0;
  for (; k + group <= d; k += group) {
    Vec<T> sums[2] = {};
    PK_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i * kVectorBytes % 64 == 0) prefetch(point + k + i * lanes, ahead);
      const Vec<T> v = load(point + k + i * lanes);
      sums[i % 2] = mul_add(v, v, sums[i % 2]);
    }
    add(sums[0] + sums[1]);
  }
  for (; k < d; k += lanes) {
    const Vec<T> v = k + lanes <= d ? load(point + k) : load_first(point + k, int(d - k));
    add(v * v);
  }
  return sum_lanes(total + carry);
}

// At least what a sum of d squares or products can lose as they underflow, over eps.
template <class T>
constexpr T underflow_of_squares(int64_t d) {
  return T(d) * std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();
}

// For bounds on the error of a product. It is NaN only if the point holds NaN.
template <class T>
T length_bound(const T* point, int64_t d) {
  const T squared = squared_length(point, d);
  // A sum that overflows may be NaN too.
  const bool overflowed = squared != squared && std::none_of(point, point + d, [](T v) { return v != v; });
  return overflowed ? kInfinity<T> : std::sqrt(squared + underflow_of_squares<T>(d));
}

// Squared lengths within this factor of 1 have lost nothing that matters, and their products stay in range.
template <class T>
inline constexpr T kLeastSafeSquare = std::numeric_limits<T>::min() * T(0x1p60);

// A point that is 0, or holds inf or NaN, gives NaN. `to` has room for whole vectors, and may be the point.
template <class T>
Shrinkage<T> write_direction(const T* point, int64_t d, int64_t ahead, T* to) {
  T squared = squared_length(point, d, ahead);
  int exponent = 0;
  if (!(squared > kLeastSafeSquare<T> && squared < 1 / kLeastSafeSquare<T>)) {
    T largest = 0;
    for (int64_t k = 0; k < d; ++k) largest = std::max(largest, std::abs(point[k]));
    if (largest > 0 && largest < kInfinity<T>) {
      exponent = -std::ilogb(largest);
      for (int64_t k = 0; k < d; ++k) to[k] = std::ldexp(point[k], exponent);
      squared = squared_length(point = to, d);
    } else {
      squared = std::numeric_limits<T>::quiet_NaN();
    }
  }
  const T inverse = T(1 / std::sqrt(double(squared)));
  int64_t k = 0;
  for (; k + kLanes<T> <= d; k += kLanes<T>) store(to + k, load(point + k) * inverse);
  if (k < d) store(to + k, load_first(point + k, int(d - k)) * inverse);
  return {inverse, exponent};
}

}  // namespace pairkit
