// A contraction overwrites the sums for rows and weights. This lets a measure of several passes add to them.
#pragma once

#include "pairs/contract.h"

namespace pairkit {

template <class T>
class FurtherPass {
 public:
  // Calls contraction(partials), and adds what it found to `to`.
  template <class Contraction>
  void add(const Tile<T>& tile, const Partials<T>& to, Contraction contraction) {
    const int64_t row_size = tile.x_count() * tile.d;
    const Partials<T> own{to.rows ? rows_.reserve(row_size + kLanes<T>) : nullptr, to.columns,
                          to.weights ? weights_.reserve(tile.d + kLanes<T>) : nullptr};
    contraction(own);
    if (to.rows) accumulate(own.rows, row_size, to.rows);
    if (to.weights) accumulate(own.weights, tile.d, to.weights);
  }

 private:
  static void accumulate(const T* from, int64_t count, T* to) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] += from[i];
  }

  Buffer<T> rows_, weights_;
};

}  // namespace pairkit
