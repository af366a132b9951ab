// The functions that kernels are sums of. A term's argument is u = rate * (the measure's value), and each
// writes itself as factor * exp(exponent), from which its value, logarithm and derivatives all follow.
#pragma once

#include <vector>

#include "base/elementary.h"

namespace pairkit {

// Keep in step with _formulas/terms.py. Matérn with nu = order + 1/2 is kMatern + order; a power is -degree.
enum TermKind { kExponential = 0, kRationalQuadratic = 1, kNegated = 2, kMatern = 3 };
inline constexpr int kHighestMaternOrder = 20;

// Each of these is to be multiplied by exp(exponent).
template <class V>
struct Parts {
  V exponent, factor;
  V slope;        // derivative in u
  V shape_slope;  // derivative in the term's shape parameter
};

struct Term {
  static constexpr bool has_exponent = true, has_factor = false;
};

// exp(-u)
template <class T>
struct ExponentialTerm : Term {
  using V = Vec<T>;
  PK_INLINE Parts<V> parts(V u) const { return {-u, splat(T(1)), splat(T(-1)), V{}}; }
};

// (1 + u / alpha)^-alpha
template <class T>
struct RationalQuadraticTerm : Term {
  using V = Vec<T>;
  T alpha;
  PK_INLINE Parts<V> parts(V u) const {
    const V t = lesser(splat(std::numeric_limits<T>::max()), u / alpha), log = logarithm_1p(t), inverse = 1 / (1 + t);
    // t / (1 + t) - log(1 + t) cancels for small t. With z = t / (2 + t), the logarithm is 2 atanh(z).
    const V z = t / (2 + t), zz = z * z;
    constexpr std::array<T, 8> atanh_tail{T(1) / 3,  T(1) / 5,  T(1) / 7,  T(1) / 9,
                                          T(1) / 11, T(1) / 13, T(1) / 15, T(1) / 17};
    const V near = -2 * zz * (1 / (1 + z) + z * polynomial(zz, atanh_tail));
    return {u < kInfinity<T> ? -alpha * log : -u, splat(T(1)), -inverse, t < T(0.25) ? near : t * inverse - log};
  }
};

// -u
template <class T>
struct NegatedTerm : Term {
  using V = Vec<T>;
  static constexpr bool has_exponent = false, has_factor = true;
  PK_INLINE Parts<V> parts(V u) const { return {V{}, -u, splat(T(-1)), V{}}; }
};

// (u + offset)^degree
template <class T>
struct PowerTerm : Term {
  using V = Vec<T>;
  static constexpr bool has_exponent = false, has_factor = true;
  int degree;
  T offset;
  PK_INLINE Parts<V> parts(V u) const {
    V lower = splat(T(1)), square = u + offset;
    for (int bits = degree - 1; bits > 0; bits /= 2, square *= square) {
      if (bits % 2) lower *= square;
    }
    return {V{}, lower * (u + offset), lower * T(degree), lower * T(degree)};
  }
};

// The polynomials of one Matérn order, from the constant term up.
template <class T>
struct MaternSeries {
  std::vector<T> factor, slope;
  // (e^a - factor(a)) / a^2, for a < reach. Every coefficient is positive, so k - 1 comes without
  // cancellation.
  std::vector<T> excess;
  T reach;

  explicit MaternSeries(int order) : reach(T(std::sqrt(0.6 * std::max(2 * order - 1, 1)))) {
    // ratio is coefficient k of the factor, times k!.
    long double ratio = 1, inverse_factorial = 1, power = 1;
    for (int k = 0; k <= order + 1 || inverse_factorial * power > std::numeric_limits<T>::epsilon() / 16; ++k) {
      if (k <= order) factor.push_back(T(ratio * inverse_factorial));
      if (k >= 1 && k <= order) slope.push_back(T(-ratio * inverse_factorial * k / (2 * (2 * order - k))));
      if (k >= 2) excess.push_back(T((1 - ratio) * inverse_factorial));
      ratio = k < order ? ratio * 2 * (order - k) / (2 * order - k) : 0;
      inverse_factorial /= k + 1;
      power *= reach;
    }
  }

  static const MaternSeries& of(int order) {
    static const auto all = [] {
      std::vector<MaternSeries> series;
      for (int i = 0; i <= kHighestMaternOrder; ++i) series.emplace_back(i);
      return series;
    }();
    return all[order];
  }
};

// exp(-a) with a = sqrt(u): Matérn 1/2, whose derivative at 0 does not exist.
template <class T>
struct RoughMaternTerm : Term {
  using V = Vec<T>;
  PK_INLINE Parts<V> parts(V u) const {
    const V a = root(u);
    return {-a, splat(T(1)), keep(a != T(0), T(-0.5) / a), V{}};
  }
};

// factor(a) exp(-a) with a = sqrt(u). Order 0 stands for one that is known only at run time.
template <class T, int Order>
struct MaternTerm : Term {
  using V = Vec<T>;
  static constexpr bool has_factor = true;
  const MaternSeries<T>& series;

  PK_INLINE static V horner(V a, const T* coefficients, int count) {
    V value = splat(coefficients[count - 1]);
    _Pragma("GCC unroll 2") for (int i = count - 2; i >= 0; --i) value = mul_add(value, a, splat(coefficients[i]));
    return value;
  }
  int order() const { return Order ? Order : int(series.slope.size()); }

  // Here exp(-a) is 0 already; beyond, the polynomial could overflow and make that NaN.
  PK_INLINE static V clamped_root(V u) { return lesser(splat(T(sizeof(T) == 4 ? 800 : 1600)), quick_root(u)); }

  PK_INLINE Parts<V> parts(V u) const {
    const V a = clamped_root(u);
    const V factor = horner(a, series.factor.data(), order() + 1), slope = horner(a, series.slope.data(), order());
    if constexpr (Order) return {-a, factor, slope, V{}};
    // A high order's factor is so large that exp(-a) would underflow long before their product does.
    const V half = exponential(a * T(-0.5));
    return {a * T(-0.5), factor * half, slope * half, V{}};
  }

  // For logarithms: valid at any distance, as the leading power moves into the exponent.
  PK_INLINE Parts<V> far_parts(V u) const {
    const V a = root(u), unit = lesser(splat(std::numeric_limits<T>::max()), greater(splat(T(1)), a));
    const V scaled = lesser(splat(T(1)), a), shrink = 1 / unit;
    V factor = splat(series.factor[order()]), slope{}, power = splat(T(1));
    for (int k = order() - 1; k >= 0; --k) {
      power *= shrink;
      factor = mul_add(factor, scaled, power * series.factor[k]);
      slope = mul_add(slope, scaled, power * series.slope[k]);
    }
    return {mul_add(logarithm(unit), splat(T(order())), -a), factor, slope, V{}};
  }

  PK_INLINE V minus_one(V u) const {
    const V a = clamped_root(u), decay = exponential(-a);
    const V far = mul_add(horner(a, series.factor.data(), order() + 1), decay, splat(T(-1)));
    const auto near = a < series.reach;
    if (!lane_mask(near)) return far;
    return near ? -u * decay * horner(a, series.excess.data(), int(series.excess.size())) : far;
  }
};

}  // namespace pairkit
