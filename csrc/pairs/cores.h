// A core says how two points combine, one feature at a time:
//   term(x, y, aux)   what a feature adds to the pair's total; 0 where both are 0, which is how tails are padded
//   slope(x, y, aux)  its derivative in x, over `gain`; the derivative in y is the negative, unless slope_y is given
// `aux` is a number per pair from an earlier pass. Arguments are vectors.
#pragma once

#include "base/elementary.h"

namespace pairkit {

struct Core {
  static constexpr int rows = 4;      // of the register tile; more than fit in the registers spill
  static constexpr int features = 1;  // that backward takes at once
  static constexpr int gain = 1;
  // Whether the slope costs so little that backward gains from a compiled variant for each side alone.
  static constexpr bool is_cheap = false;
  // Whether the term costs less than loading its arguments. It must not depend on their order.
  static constexpr bool waits_for_loads = false;
  // Whether the slope is finite whatever the points hold, so that a pull of 0 cancels it.
  static constexpr bool has_finite_slope = false;
  static constexpr bool has_aux = false, takes_weights = true;
  // A total is a sum, unless a core overrides these two.
  static constexpr bool sums = true;
  template <class V>
  static V combine(V a, V b) {
    return a + b;
  }
};

template <class V>
PK_INLINE V signed_like(V size, V difference) {
  return keep(difference != Lane<V>(0), flip_by(size, difference));
}

// (x - y)^2
struct Squared : Core {
  static constexpr int rows = 6, features = 2, gain = 2;
  static constexpr bool is_cheap = true, waits_for_loads = true;
  auto term(auto x, auto y, auto) const { return (x - y) * (x - y); }
  auto add_term(auto total, auto x, auto y) const { return mul_add(x - y, x - y, total); }
  auto slope(auto x, auto y, auto) const { return x - y; }
};

// x * y
struct Dot : Core {
  static constexpr int rows = 6;
  static constexpr bool is_cheap = true, waits_for_loads = true;
  auto term(auto x, auto y, auto) const { return x * y; }
  auto add_term(auto total, auto x, auto y) const { return mul_add(x, y, total); }
  auto slope(auto, auto y, auto) const { return y; }
  auto slope_y(auto x, auto, auto) const { return x; }
};

// |x - y|
struct Absolute : Core {
  static constexpr bool is_cheap = true, waits_for_loads = true, has_finite_slope = true;
  auto term(auto x, auto y, auto) const { return magnitude(x - y); }
  template <class V>
  V slope(V x, V y, V) const {
    return signed_like(splat(Lane<V>(1)), x - y);
  }
};

// 1 where x differs from y
struct Differs : Core {
  template <class V>
  V term(V x, V y, V) const {
    return keep(x != y, splat(Lane<V>(1)));
  }
};

// The largest |x - y|
struct Largest : Core {
  static constexpr bool waits_for_loads = true, sums = false, takes_weights = false;
  // As integers, magnitudes keep their order and NaN is above them all, so it propagates for free.
  template <class V>
  static V combine(V a, V b) {
    // Without the pin, GCC keeps each total twice: as integers and as floats.
    return in_register(V(greater(Bits<V>(a), Bits<V>(b))));
  }
  auto term(auto x, auto y, auto) const { return magnitude(x - y); }
};

// 1 where |x - y| is the pair's largest. The slope is that of the sum of those differences.
struct Ties : Core {
  static constexpr bool has_aux = true, takes_weights = false, has_finite_slope = true;
  template <class V>
  V term(V x, V y, V largest) const {
    return keep(magnitude(x - y) == largest, splat(Lane<V>(1)));
  }
  auto slope(auto x, auto y, auto largest) const { return signed_like(term(x, y, largest), x - y); }
};

// The next two are (|x - y| / unit)^p. Their derivatives carry a factor unit / p, which the root's cancels;
// leaving it out of both keeps every number in range.
struct ScaledSquare : Core {
  static constexpr int rows = 1;
  static constexpr bool has_aux = true;
  auto slope(auto x, auto y, auto unit) const { return (x - y) / unit; }
  auto term(auto x, auto y, auto unit) const { return slope(x, y, unit) * slope(x, y, unit); }
  auto weight_slope(auto x, auto y, auto unit) const { return slope(x, y, unit) * (x - y) / 2; }
};

// Another core, over the features that are NaN in neither point.
template <class C>
struct Present : Core {
  static constexpr int rows = std::min(C::rows, Core::rows), gain = C::gain;
  static constexpr bool has_aux = C::has_aux, sums = C::sums, takes_weights = false;
  template <class V>
  static V combine(V a, V b) {
    return C::combine(a, b);
  }
  auto term(auto x, auto y, auto aux) const { return keep((x == x) & (y == y), C{}.term(x, y, aux)); }
  auto slope(auto x, auto y, auto aux) const { return keep((x == x) & (y == y), C{}.slope(x, y, aux)); }
};

// base^exponent, for base >= 0
template <class V>
PK_INLINE V power(V base, Lane<V> exponent) {
  const V scaled = logarithm(base) * exponent;
  return scaled > Elementary<Lane<V>>::exp_highest ? splat(kInfinity<Lane<V>>) : exponential(scaled);
}

template <class T>
class Power {
 public:
  // Huge exponents all act alike, and must stay finite in T.
  explicit Power(double exponent)
      : exponent_(T(std::clamp(exponent, -1e30, 1e30))),
        halves_(exponent > 0 && exponent <= 8 && 2 * exponent == int(2 * exponent) ? int(2 * exponent) : 0) {}

  T exponent() const { return exponent_; }
  PK_INLINE Vec<T> of(Vec<T> base) const {
    if (!halves_) return power(base, exponent_);
    // The usual exponents, small multiples of 1/2, need no logarithm.
    Vec<T> result = halves_ % 2 ? root(base) : base;
    for (int left = (halves_ - 1) / 2; left > 0; --left) result *= base;
    return result;
  }

 private:
  T exponent_;
  int halves_;
};

template <class T>
struct ScaledPower : Core {
  using V = Vec<T>;
  static constexpr int rows = 1;
  static constexpr bool has_aux = true;
  Power<T> p, p_minus_one;

  explicit ScaledPower(double exponent)
      : p(std::copysign(std::max(std::abs(exponent), 1e-30), exponent)), p_minus_one(exponent - 1) {}

  PK_INLINE V term(V x, V y, V unit) const { return p.of(magnitude(x - y) / unit); }
  // Too long to gain from being copied into the register tiles.
  __attribute__((noinline)) V slope(V x, V y, V unit) const {
    return signed_like(p_minus_one.of(magnitude(x - y) / unit), x - y);
  }
  __attribute__((noinline)) V weight_slope(V x, V y, V unit) const { return term(x, y, unit) * unit / p.exponent(); }
};

}  // namespace pairkit
