// The norms by which the walks of a tree compare points and boxes.
#pragma once

#include "pairs/call.h"
#include "pairs/reduce.h"
#include "pairs/search/tree.h"

namespace pairkit {

// A norm fills keys[i] for i < Count, from gap(i, k), the difference in feature k. It may leave a lower bound where
// that is above the gates.
template <class C, bool Scaled>
struct NormOfCore {
  static constexpr bool kScaled = Scaled;
  explicit NormOfCore(double) {}

  template <int Count, class V, class Gap>
  PK_INLINE void operator()(int64_t d, Gap gap, V, V (&keys)[Count]) const {
    PK_UNROLL
    for (int i = 0; i < Count; ++i) keys[i] = V{};
    int64_t k = 0;
    do {
      PK_UNROLL
      for (int i = 0; i < Count; ++i) keys[i] = add_feature<false>(C{}, keys[i], gap(i, k), V{}, V{}, V{});
    } while (++k < d);
  }
};

// Any other p, relative to the largest difference. That is a lower bound too, and spares most of the powers.
template <class T>
struct NormOfPower {
  using V = Vec<T>;
  static constexpr bool kScaled = true;
  Power<T> term, root;
  explicit NormOfPower(double p) : term(p), root(1 / p) {}

  template <int Count, class Gap>
  PK_INLINE void operator()(int64_t d, Gap gap, V gates, V (&keys)[Count]) const {
    NormOfCore<Largest, true>(0)(d, gap, gates, keys);
    for (int i = 0; i < Count; ++i) {
      if (!lane_mask(keys[i] <= gates)) continue;
      V gaps[kWidestTree];
      for (int64_t k = 0; k < d; ++k) gaps[k] = gap(i, k);
      keys[i] = finish(d, gaps, keys[i]);
    }
  }

  __attribute__((noinline)) V finish(int64_t d, const V* gaps, V largest) const {
    V sum{};
    for (int64_t k = 0; k < d; ++k) sum += term.of(magnitude(gaps[k]) / largest);
    return ((largest > T(0)) & (largest < kInfinity<T>)) ? largest * root.of(sum) : largest;
  }
};

// Gives make<Norm>() for the call's measure.
template <class T, class Make>
auto with_norm(const Call& call, Make make) {
  const double p = call.measure_traits.norm;
  if (p == 2 && !call.weights) return make.template operator()<NormOfCore<Squared, false>>();
  if (p == 2) return make.template operator()<NormOfCore<Squared, true>>();
  if (p == 1) return make.template operator()<NormOfCore<Absolute, true>>();
  if (p == kInfinity<double>) return make.template operator()<NormOfCore<Largest, false>>();
  return make.template operator()<NormOfPower<T>>();
}

}  // namespace pairkit
