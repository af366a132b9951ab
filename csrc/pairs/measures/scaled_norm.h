// A p-norm that cannot overflow or underflow on the way: unit * (sum (|x - y| / unit)^p)^(1/p), where the
// unit is the pair's largest difference.
#pragma once

#include "pairs/measures/measure.h"

namespace pairkit {

template <class T, class C, class Unit = Largest>
class ScaledNorm : public Measure<T> {
  using V = Vec<T>;

 public:
  ScaledNorm(C core, double p) : core_(core), p_(p) {}

  void evaluate(Tile<T>& tile, T* value) override {
    T *unit = tile.plane(unit_), *sum = tile.plane(sum_);
    if (p_ < 1) {
      // Such powers shrink the range, while a quotient could underflow.
      std::fill_n(unit, tile.size(), T(1));
    } else {
      this->reducer_.reduce(Unit{}, tile, unit);
      // With 0, inf or NaN as the largest, unscaled terms give the right answer.
      map_planes(tile.size(), unit, [](V v) { return ((v > T(0)) & (v < kInfinity<T>)) ? v : splat(T(1)); }, unit);
    }
    this->reducer_.reduce(core_, tile, sum, unit);
    raise(tile, 1 / p_, unit, value);
  }

  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    T* raised = tile.plane(raised_);
    raise(tile, 1 / p_ - 1, pull, raised);
    // An infinite distance makes the weight 0, which must not pass for a masked pair's.
    const auto weigh = [](V, V weight, V sum) { return keep(sum != T(0), weight + (sum - sum)); };
    chain_pull(tile.size(), pull, weigh, raised, sum_.data());
    contract(core_, tile, pull, to, unit_.data());
  }

 protected:
  // to = factor * sum^exponent
  void raise(const Tile<T>& tile, double exponent, const T* factor, T* to) const {
    const T* sum = sum_.data();
    if (p_ == 2) {
      const auto times = [&](V f, V s) { return exponent > 0 ? f * root(s) : f / root(s); };
      return map_planes(tile.size(), to, times, factor, sum);
    }
    if constexpr (std::is_same_v<T, float>) {
      // In float64 the logarithm's rounding does not show.
      for (int i = 0, size = tile.size(); i < size; i += kLanes<double>) {
        const Vec<double> product = load_as_double(factor + i) * power(load_as_double(sum + i), exponent);
        const auto narrow = __builtin_convertvector(product, Vec<float, kVectorBytes / 2>);
        std::memcpy(to + i, &narrow, sizeof narrow);
      }
      return;
    }
    for (int line = 0; line < tile.size(); line += tile.ld) {
      for (int i = line; i < line + tile.columns; ++i) to[i] = T(factor[i] * std::pow(double(sum[i]), exponent));
      std::fill(to + line + tile.columns, to + line + tile.ld, T(0));
    }
  }

  C core_;
  double p_;
  Buffer<T> unit_, sum_, raised_;
};

}  // namespace pairkit
