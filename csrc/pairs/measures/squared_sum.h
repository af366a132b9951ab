// The sum of squared differences, on which the Euclidean measures and the arc are built.
#pragma once

#include "pairs/measures/expansion.h"
#include "pairs/measures/measure.h"

namespace pairkit {

template <class T>
struct Range;
// Coordinates and weights within these limits, or zero, give squares that neither overflow nor underflow. A
// sum above `least_sum` cannot have lost digits to underflow, nor a distance within `quotient` of 1.
template <>
struct Range<float> {
  static constexpr float least = 0x1p-28f, most = 0x1p40f, weight = 0x1p16f, least_sum = 0x1p-90f, quotient = 0x1p50f;
};
template <>
struct Range<double> {
  static constexpr double least = 0x1p-400, most = 0x1p440, weight = 0x1p100, least_sum = 0x1p-950, quotient = 0x1p400;
};

// sum w (x - y)^2, where overflow and underflow do no harm: inside kernels, and between unit vectors.
template <class T, class C = Squared>
class SquaredSum : public Measure<T> {
 public:
  using Needs = typename Measure<T>::Needs;
  // By default the expansion takes any point with which it cannot overflow.
  explicit SquaredSum(bool may_expand = true, T largest_norm = std::numeric_limits<T>::max() / 8)
      : may_expand_(may_expand), expansion_(Range<T>::least_sum, largest_norm) {}

  MeasureTraits traits() const override { return {.is_stationary = true, .stacks = true, .expands = may_expand_}; }

  void evaluate(Tile<T>& tile, T* value) override {
    if (expand(tile, tile.lines_of(value), false)) return;
    if (tile.layout != Layout::kAcross || tile.d > kNarrowWidth) return this->reducer_.reduce(C{}, tile, value);
    tile.weights ? reduce_narrow<C::takes_weights>(C{}, tile, value) : reduce_narrow<false>(C{}, tile, value);
  }
  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    contract(C{}, tile, pull, to);
  }
  bool differentiate_into(Tile<T>& tile, const T* value, const T* pull, Products<T>& to) override {
    return expansion_.differentiate(tile, value, 1, false, pull, to);
  }
  Needs needs() const override { return Needs::kNothing; }

 protected:
  bool expand(Tile<T>& tile, const Lines<T>& to, bool rooted) {
    return may_expand_ && tile.expands && to.columns == tile.ld && expansion_.evaluate(tile, to, rooted);
  }

  bool may_expand_;
  Expansion<T> expansion_;
};

}  // namespace pairkit
