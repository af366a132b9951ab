// Layout::kStacked: lanes run across batch entries, so that matrices of any size, down to one pair, fill them.
#pragma once

#include <vector>

#include "pairs/matrix.h"

namespace pairkit {

struct Position {
  int r, c;
};

// Each line of a plane is one pair, and each column one entry.
template <class T>
struct Stack {
  std::vector<Position> pairs;  // the points of each line
  int x_points = 0, y_points = 0;
  // As [point][feature][entry], in lines like a plane's. Padding repeats the last entry.
  const T *x = nullptr, *y = nullptr;
};

// to[k][e] = from[e][k] for `width` numbers of `count` entries, which lie `stride` apart. `to` has lines of `ld`.
template <class T>
void stack_entries(const T* from, int64_t stride, int count, int64_t width, T* to, int ld) {
  constexpr int lanes = kLanes<T>;
  if (width == 1 && stride == 1) {
    copy_run(from, count, to);
  } else if (width >= lanes || count < lanes || 4 * width <= lanes) {
    transpose_block(from, stride, count, width, to, ld);
  } else {
    for (int next = 0; next < count; next += lanes) {
      const int first = std::min(next, count - lanes);
      Vec<T> block[lanes];
      PK_UNROLL
      for (int i = 0; i < lanes; ++i) block[i] = load_first(from + (first + i) * stride, int(width));
      transpose(block);
      PK_UNROLL
      for (int k = 0; k < lanes - 1; ++k) {
        if (k < width) store(to + k * ld + first, block[k]);
      }
    }
  }
  for (T* line = to; line < to + width * ld && count < ld; line += ld)
    std::fill(line + count, line + ld, line[count - 1]);
}

// The reverse, to entries without gaps, after which `to` has a vector of slack. Gives where they are.
template <class T>
const T* unstack_entries(const T* from, int ld, int count, int64_t width, T* to) {
  constexpr int lanes = kLanes<T>;
  if (width == 1) return from;
  if (width >= lanes || count < lanes) return transpose_block(from, ld, width, count, to, width), to;
  for (int next = 0; next < count; next += lanes) {
    const int first = std::min(next, count - lanes);
    Vec<T> block[lanes];
    PK_UNROLL
    for (int k = 0; k < lanes; ++k) block[k] = k < width ? load(from + k * ld + first) : Vec<T>{};
    transpose(block);
    // Each entry overwrites the excess of the one before.
    PK_UNROLL
    for (int i = 0; i < lanes; ++i) store(to + (first + i) * width, block[i]);
  }
  return to;
}

}  // namespace pairkit
