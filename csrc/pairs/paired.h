// Measures pairs that are picked one by one. Each pair's features are summed in the same order wherever it
// stands in the tile, so equal pairs give equal bits.
#pragma once

#include "pairs/call.h"
#include "pairs/measures/measure.h"

namespace pairkit {

struct Pair {
  int64_t i, j;  // rows of x1 and x2
};

inline constexpr int kMostPaired = 64;

// The pairs in one tile. Several passes read their points, so they should stay in L1.
inline int paired_width(const Call& call) {
  return int(std::clamp<int64_t>(4096 / (call.d() * call.item_bytes) / 4 * 4, 4, kMostPaired));
}

template <class T>
class Paired {
 public:
  Paired(const Call& call, const Measure<T>& measure)
      : call_(call), tile_(Layout::kPaired, call.d(), call.measure_traits.reading), measure_(measure.copy()) {
    tile_.rows = 1;
  }

  // Pairs then count their rows from `origin`.
  void load_entry(int64_t entry, Pair origin = {}) {
    x1_ = call_.batch.matrix(call_.x1, entry).from(origin.i, 0);
    x2_ = call_.batch.matrix(call_.x2(), entry).from(origin.j, 0);
    if (!call_.weights) return;
    call_.batch.matrix(call_.weights, entry).read(0, 0, tile_.d, weights_.reserve(tile_.d));
    tile_.weights = weights_.data();
  }

  // The values of pair(0) ... pair(count - 1).
  template <class Pick>
  const T* evaluate(int count, Pick pair) {
    tile_.start_panel(0, count);
    tile_.x.load_each([&](int c) { return x1_.from(pair(c).i, 0); }, count, tile_.d);
    tile_.y.load_each([&](int c) { return x2_.from(pair(c).j, 0); }, count, tile_.d);
    measure_->evaluate(tile_, tile_.plane(values_));
    return values_.data();
  }

  // For the pairs that were evaluated last: their gradients, one row of x1 and one of x2 per pair.
  void differentiate(const T* pull, const Partials<T>& to) {
    std::copy_n(pull, tile_.columns, pull_.zeroed(tile_.ld));
    measure_->differentiate(tile_, values_.data(), pull_.data(), to);
  }

 private:
  const Call& call_;
  Tile<T> tile_;
  MeasurePointer<T> measure_;
  Matrix x1_{}, x2_{};
  Buffer<T> weights_, values_, pull_;
};

}  // namespace pairkit
