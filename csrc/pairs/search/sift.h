// Finds the few keys of a plane that pass their queries' gates.
#pragma once

#include <span>

#include "pairs/points.h"

namespace pairkit {

// Calls offer(first column, line, keys) for each vector of a plane in which a key passes gates(first column). Before
// that it calls see_least(first column, keys), with each column's least. `ld` is a multiple of two vectors.
template <class T, class Gates, class SeeLeast, class Offer>
PK_INLINE void sift(const T* plane, int rows, int columns, int ld, Gates gates, SeeLeast see_least, Offer offer) {
  for (int c = 0; c < columns; c += 2 * kLanes<T>) {
    // This passes over NaN.
    Vec<T> least[2] = {splat(kInfinity<T>), splat(kInfinity<T>)};
    for (const T *line = plane + c, *end = line + rows * ld; line < end; line += ld) {
      least[0] = lesser(load(line), least[0]);
      least[1] = lesser(load(line + kLanes<T>), least[1]);
    }
    for (int half = 0, first = c; half < 2; ++half, first += kLanes<T>) {
      if (!lane_mask((half ? least[1] : least[0]) <= gates(first))) continue;
      see_least(first, half ? least[1] : least[0]);
      // Noted without a branch, as hardly any could be predicted.
      const Vec<T> gate = gates(first);
      int passed[kMaxSide + 1], count = 0;
#pragma GCC unroll 4
      for (int r = 0; r < rows; ++r) {
        passed[count] = r;
        count += lane_mask(load(plane + r * ld + first) <= gate) != 0;
      }
      for (const int r : std::span(passed, count)) offer(first, r, load(plane + r * ld + first));
    }
  }
}

}  // namespace pairkit
