// The k least keys so far, in order and with their rows, for each column of a panel. A vector of columns takes a row
// with no branch, which beats any heap while k is small.
#pragma once

#include "base/buffer.h"
#include "base/simd.h"

namespace pairkit {

template <class T>
class Ladder {
  using V = Vec<T>;
  using Rows = Bits<V>;

 public:
  static constexpr int64_t kMostRungs = 40;

  // Where it is empty, the key is inf and the row is -1.
  struct Rung {
    V keys;
    Rows rows;
  };

  void reset(int columns, int k) {
    k_ = k;
    const int count = int(ceil_div(columns, kLanes<T>)) * k;
    std::fill_n(rungs_.reserve(count), count, Rung{splat(kInfinity<T>), Rows{} - 1});
  }

  // Of the columns from `first` on.
  const Rung* rungs(int first) const { return rungs_.data() + unsigned(first) / kLanes<T> * k_; }

  // It goes behind equal keys. Returns what falls off the end. No key may be NaN.
  PK_INLINE Rung insert(int first, Rung given) {
    Rung moving = given;
    for (Rung *rung = const_cast<Rung*>(rungs(first)), *end = rung + k_; rung < end; ++rung) {
      const Rung held = *rung;
      const Rows is_before = given.keys < held.keys;
      *rung = {lesser(held.keys, moving.keys), choose(is_before, moving.rows, held.rows)};
      moving = {greater(held.keys, given.keys), choose(is_before, held.rows, given.rows)};
    }
    return moving;
  }

 private:
  PK_INLINE static Rows choose(Rows mask, Rows yes, Rows no) { return Rows(mask ? V(yes) : V(no)); }

  int k_ = 0;
  Buffer<Rung> rungs_;
};

}  // namespace pairkit
