// A gradient's bound is on the sum of its terms. The products' error for a pair grows with w (|x| + |y|), and may be
// that of kGain w |x - y|. Most pairs stay far below that, and what they leave pays for some that do not.
#pragma once

#include <vector>

#include "pairs/centred.h"
#include "pairs/contract.h"

namespace pairkit {

template <class T>
class Allowance {
  using V = Vec<T>;
  // No pair that the guard trusts has more.
  static constexpr T kGain = T(2.449);

 public:
  // Moves the doubtful pairs that both their points can afford into `trusted`, whose lines lie kOuterStride apart.
  // `distance` takes a vector of the plane `value`. Squared norms below `least` may have underflowed.
  template <class Distance>
  void admit(const Tile<T>& tile, const Centred<T>& centred, T least, const T* value, Distance distance, const T* pull,
             T* trusted, std::vector<Position>& doubtful) {
    const int ld = tile.ld;
    T *of_columns = columns_.reserve(2 * kOuterDepth), *lengths = of_columns + kOuterDepth;
    if (std::exchange(panel_, tile.panel) != tile.panel) {
      std::fill_n(of_columns, ld, T(0));
      map_planes(ld, lengths, [=](V norm) { return root(norm + least); }, centred.column_norms());
    }
    T margins[kOuterDepth];
    auto next = doubtful.begin(), kept = next;
    for (int r = 0; r < tile.rows; ++r, value += ld, pull += ld, trusted += kOuterStride<T>) {
      const T length = std::sqrt(centred.row_norms()[r] + least);
      V sum{};
      for (int c = 0; c < ld; c += kLanes<T>) {
        const V margin = kGain * distance(load(value + c)) - (load(lengths + c) + length);
        const V weight = magnitude(load(trusted + c)), left = if_pulled<true>(weight, weight * margin);
        store(margins + c, margin), store(of_columns + c, load(of_columns + c) + left);
        sum += left;
      }
      T of_row = sum_lanes(sum);
      for (; next != doubtful.end() && next->r == r; ++next) {
        const int c = next->c;
        const T cost = -std::abs(pull[c]) * margins[c];
        if (cost <= of_row && cost <= of_columns[c] && of_row + of_columns[c] < kInfinity<T>) {
          of_row -= cost, of_columns[c] -= cost, trusted[c] = pull[c];
        } else {
          *kept++ = *next;
        }
      }
    }
    doubtful.erase(kept, doubtful.end());
  }

  // The last tile did not go to the products after all, so it has left nothing.
  void forget() { panel_ = -1; }

 private:
  int64_t panel_ = -1;
  // What each column has left, and its length.
  Buffer<T> columns_;
};

}  // namespace pairkit
