// Vector exp and log, within 2 eps. The polynomials are near-minimax fits on the reduced range.
#pragma once

#include <array>

#include "base/simd.h"

namespace pairkit {

template <class T>
struct Elementary;

template <>
struct Elementary<float> {
  static constexpr int mantissa_bits = 23, bias = 127;
  static constexpr float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
  static constexpr float exp_lowest = -87.3f, exp_highest = 88.3f;
  // (e^r - 1 - r) / r^2 on |r| <= log(2) / 2
  static constexpr std::array<float, 5> exp_tail{0.5f, 0.166665767f, 0.0416665542f, 0.00836323288f, 0.00139262508f};
  // 2^f on |f| <= 1/2
  static constexpr std::array<float, 6> exp2{1.0f,          0.693146977f,   0.24022242f,
                                             0.0555073394f, 0.00967151658f, 0.00132646683f};
  // (2 atanh(s) / s - 2) / s^2, as a polynomial in s^2
  static constexpr std::array<float, 3> log_tail{0.666666851f, 0.399887577f, 0.295809859f};
};

template <>
struct Elementary<double> {
  static constexpr int mantissa_bits = 52, bias = 1023;
  static constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
  static constexpr double exp_lowest = -708.3, exp_highest = 709.4;
  static constexpr std::array<double, 11> exp_tail{0.5,
                                                   0.1666666666666667,
                                                   0.04166666666666667,
                                                   0.008333333333326084,
                                                   0.0013888888888883711,
                                                   0.0001984126987500228,
                                                   2.480158732567746e-05,
                                                   2.755725517000089e-06,
                                                   2.755727347871858e-07,
                                                   2.5105312729622103e-08,
                                                   2.09147553258932e-09};
  static constexpr std::array<double, 12> exp2{1.0,
                                               0.6931471805599453,
                                               0.2402265069591013,
                                               0.055504108664820126,
                                               0.00961812910759413,
                                               0.0013333558146764273,
                                               0.00015403530457082465,
                                               1.5252733503052672e-05,
                                               1.3215435303073632e-06,
                                               1.0178195515580377e-07,
                                               7.073778954308618e-09,
                                               4.4353664064897393e-10};
  static constexpr std::array<double, 7> log_tail{0.666666666666667,   0.3999999999989889, 0.28571428626253836,
                                                  0.22222211089379496, 0.1818289243253687, 0.15331611722055008,
                                                  0.14617807153417325};
};

// Coefficients run from the constant term up.
template <class V, size_t N>
PK_INLINE V polynomial(V x, const std::array<Lane<V>, N>& coefficients) {
  V value = splat(coefficients[N - 1]);
  PK_UNROLL
  for (int i = int(N) - 2; i >= 0; --i) value = mul_add(value, x, splat(coefficients[i]));
  return value;
}

// Adding this rounds to an integer n and leaves it, biased, in the low bits.
template <class T>
static constexpr T kRounder = T(int64_t{3} << (Elementary<T>::mantissa_bits - 1)) + Elementary<T>::bias;
template <class T>
static constexpr T kLog2E = T(1.4426950408889634);

// 2^n, from n + kRounder. One step below the lowest normal exponent, its bits are those of 0.
template <class V>
PK_INLINE V whole_power_of_two(V shifted) {
  return V(Vec<std::make_unsigned_t<Lane<Bits<V>>>>(shifted) << Elementary<Lane<V>>::mantissa_bits);
}

// 2^x for x <= 0, and 0 below the normal range. It takes a third less time than e^x, so it suits an argument
// that is a rounded product anyway.
template <class V>
PK_INLINE V power_of_two(V x) {
  using T = Lane<V>;
  x = greater(splat(T(-Elementary<T>::bias)), x);
  const V shifted = x + kRounder<T>;
  return whole_power_of_two(shifted) * polynomial(x - (shifted - kRounder<T>), Elementary<T>::exp2);
}

// sums += e^x for x <= 0, like power_of_two(). The steps of all the vectors take turns, or the processor would look too
// few of them ahead.
template <int Count, class V>
PK_INLINE void add_exponentials(V (&x)[Count], V (&sums)[Count]) {
  using T = Lane<V>;
  constexpr auto& coefficients = Elementary<T>::exp2;
  V shifted[Count], values[Count];
  PK_UNROLL
  for (int i = 0; i < Count; ++i) {
    x[i] = greater(splat(T(-Elementary<T>::bias * 0.6931471805599453)), x[i]);
    shifted[i] = mul_add(x[i], splat(kLog2E<T>), splat(kRounder<T>));
    x[i] = mul_add(x[i], splat(kLog2E<T>), kRounder<T> - shifted[i]), values[i] = splat(coefficients.back());
  }
  PK_UNROLL
  for (int step = int(coefficients.size()) - 2; step >= 0; --step) {
    PK_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = in_register(mul_add(values[i], x[i], splat(coefficients[step])));
  }
  PK_UNROLL
  for (int i = 0; i < Count; ++i) sums[i] = mul_add(whole_power_of_two(shifted[i]), values[i], sums[i]);
}

// e^x = scale * (1 + excess), which gives both e^x and e^x - 1 without cancellation. A result below the
// normal range is 0, as subnormal arithmetic is slow. x must not exceed Elementary::exp_highest.
template <class V>
struct Exponential {
  using T = Lane<V>;
  V scale, excess;

  PK_INLINE explicit Exponential(V x) {
    using E = Elementary<T>;
    x = greater(splat(T(-E::bias * 0.6931471805599453)), x);
    const V shifted = mul_add(x, splat(kLog2E<T>), splat(kRounder<T>)), n = shifted - kRounder<T>;
    const V r = mul_add(n, splat(-E::ln2_low), mul_add(n, splat(-E::ln2_high), x));
    scale = whole_power_of_two(shifted);
    excess = mul_add(polynomial(r, E::exp_tail), r * r, r);
  }
  PK_INLINE V value() const { return mul_add(scale, excess, scale); }
  PK_INLINE V minus_one() const { return mul_add(scale, excess, scale - T(1)); }
};

template <class V>
PK_INLINE V exponential(V x) {
  return Exponential<V>(x).value();
}

// log(x) for x >= 0, subnormal, infinite and NaN included.
template <class V>
PK_INLINE V logarithm(V x) {
  using T = Lane<V>;
  using E = Elementary<T>;
  using U = Vec<std::make_unsigned_t<Lane<Bits<V>>>>;
  constexpr T two_to_mantissa = T(int64_t{1} << E::mantissa_bits);
  const auto subnormal = x < std::numeric_limits<T>::min();
  // x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const U lowest = U(splat(T(0.7071067811865476)));
  const U bits = U(subnormal ? x * two_to_mantissa : x) + (U(splat(T(1))) - lowest);
  const V f = V((bits & ((Lane<U>{1} << E::mantissa_bits) - 1)) + lowest) - T(1);
  const V n = V((bits >> E::mantissa_bits) | U(splat(two_to_mantissa))) - (two_to_mantissa + E::bias) -
              keep(subnormal, splat(T(E::mantissa_bits)));
  const V s = f / (f + T(2)), squared = s * s;
  const V fraction = mul_add(s, mul_add(polynomial(squared, E::log_tail), squared, -f), f);
  const V result = mul_add(n, splat(E::ln2_high), mul_add(n, splat(E::ln2_low), fraction));
  return x == T(0) ? splat(-kInfinity<T>) : x < kInfinity<T> ? result : x;
}

// log(1 + x) for x >= 0.
template <class V>
PK_INLINE V logarithm_1p(V x) {
  using T = Lane<V>;
  const V sum = x + T(1);
  return logarithm(sum) + keep(x < kInfinity<T>, (x - (sum - T(1))) / sum);
}

}  // namespace pairkit
