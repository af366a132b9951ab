// The guarded expansion: |x - y|^2 = |x|^2 + |y|^2 - 2 x.y, at one multiply-add per feature instead of two
// operations. It cancels when the result is small beside the norms, so the points are centred first, and
// every pair that still cancels is recomputed from its differences.
#pragma once

#include <vector>

#include "pairs/reduce.h"

namespace pairkit {

template <class T>
class Expansion {
  using V = Vec<T>;
  static constexpr int kLanesOfT = kLanes<T>;
  // A pair is trusted above this share of |x|^2 + |y|^2. The dot product's 20 eps then grow to 40, of the 64
  // allowed.
  static constexpr T kTrusted = T(1) / 3;
  // A repair costs about three tiled pairs, so beyond one in this many the direct tile is faster.
  static constexpr int kRepairShare = 16;
  // Tiles left to the direct path after such a failure: their neighbours usually fail too.
  static constexpr int kRest = 15;

 public:
  // Returns false if the tile is better computed directly.
  bool evaluate(Tile<T>& tile, Reducer<T>& reducer, T* value) {
    if (panel_ != tile.panel) start_panel(tile);
    if (resting_ > 0) return --resting_, false;
    const int64_t stride = padded(tile.d);
    T* centred = rows_.reserve(std::max(tile.rows, kStrip<T>) * stride);
    const T* x[kMaxSide];
    T norms[kMaxSide];
    for (int r = 0; r < tile.rows; ++r) {
      norms[r] = centre_point(tile, tile.x[r], centred + r * stride);
      x[r] = centred + r * stride;
    }
    reducer.across(Dot{}, tile, {x, strips_.data(), nullptr}, value);

    doubtful_.clear();
    const size_t most = tile.rows * tile.columns / kRepairShare;
    const T* column_norms = column_norms_.data();
    for (int r = 0, ld = tile.ld; r < tile.rows; ++r) {
      const V row_norm = splat(norms[r]);
      for (int c = 0; c < ld; c += kLanesOfT) {
        const V sum = row_norm + load(column_norms + c);
        const V squared = mul_add(load(value + r * ld + c), splat(T(-2)), sum);
        store(value + r * ld + c, squared);
        // NaN and overflowed norms fail this comparison as well.
        unsigned failed = lane_mask(~(squared > sum * kTrusted));
        for (; failed; failed &= failed - 1) {
          const int column = c + std::countr_zero(failed);
          if (column < tile.columns) doubtful_.push_back({r, column});
          if (column >= tile.columns) value[r * ld + column] = 1;
        }
      }
      if (doubtful_.size() > most) return resting_ = kRest, false;
    }
    Reducer<T>::some(
        Squared{}, tile, int(doubtful_.size()), [next = doubtful_.data()]() mutable { return *next++; }, value);
    return true;
  }

 private:
  // Whole groups of four vectors; the extra cache line keeps rows of 2^k bytes out of each other's cache
  // sets.
  static int64_t padded(int64_t d) { return round_up(d, 4 * kLanesOfT) + 64 / sizeof(T); }

  static V read(const T* point, int64_t k, int64_t d) {
    return k + kLanesOfT <= d ? load(point + k) : k < d ? load_first(point + k, int(d - k)) : V{};
  }
  static V median(V a, V b, V c) { return greater(lesser(a, b), lesser(greater(a, b), c)); }

  void start_panel(Tile<T>& tile) {
    panel_ = tile.panel;
    resting_ = 0;
    const int64_t d = tile.d, stride = padded(d);
    // The median of medians of 27 columns: an outlier would ruin a mean, and NaN or inf must not get in.
    T *centre = centre_.reserve(stride), *scales = scales_.reserve(stride);
    for (int64_t k = 0; k < stride; k += kLanesOfT) {
      V sample[27];
      for (int i = 0; i < 27; ++i) sample[i] = read(tile.y[i * tile.columns / 27], k, d);
      for (int count = 9; count > 0; count /= 3) {
        for (int i = 0; i < count; ++i) sample[i] = median(sample[i], sample[i + count], sample[i + 2 * count]);
      }
      store(centre + k, keep(magnitude(sample[0]) < kInfinity<T>, sample[0]));
      if (tile.weights) store(scales + k, root(read(tile.weights, k, d)));
    }
    T *strips = strips_.reserve(tile.ld * d), *norms = column_norms_.reserve(tile.ld);
    T* centred = rows_.reserve(std::max(tile.rows, kStrip<T>) * stride);
    for (int c = 0; c < tile.ld; c += kStrip<T>) {
      const T* strip[kStrip<T>];
      for (int i = 0; i < kStrip<T>; ++i) {
        norms[c + i] = centre_point(tile, tile.y[std::min(c + i, tile.columns - 1)], centred + i * stride);
        strip[i] = centred + i * stride;
      }
      pack(strip, kStrip<T>, kStrip<T>, d, kStrip<T>, strips + c * d);
    }
  }

  // Returns the centred point's squared norm, or infinity if the expansion could overflow.
  T centre_point(const Tile<T>& tile, const T* point, T* to) const {
    const T *centre = centre_.data(), *scales = tile.weights ? scales_.data() : nullptr;
    const int64_t d = tile.d;
    V total{}, carry{};
    const auto group = [&](int64_t first, auto fetch) __attribute__((always_inline)) {
      V squares{};
      PK_UNROLL
      for (int64_t k = first; k < first + 4 * kLanesOfT; k += kLanesOfT) {
        V centred = fetch(k) - load(centre + k);
        if (scales) centred *= load(scales + k);
        store(to + k, centred);
        squares = mul_add(centred, centred, squares);
      }
      // Each addition's error is recovered off the critical path, which Kahan's form would lengthen.
      const V next = total + squares;
      carry += lesser(total, squares) - (next - greater(total, squares));
      total = next;
    };
    int64_t k = 0;
    for (; k + 4 * kLanesOfT <= d; k += 4 * kLanesOfT) group(k, [&](int64_t at) { return load(point + at); });
    if (k < d) group(k, [&](int64_t at) { return read(point, at, d); });
    const T norm = sum_lanes(total + carry);
    return norm < std::numeric_limits<T>::max() / 8 ? norm : kInfinity<T>;
  }

  int64_t panel_ = -1;
  int resting_ = 0;
  Buffer<T> centre_, scales_, strips_, column_norms_, rows_;
  std::vector<Position> doubtful_;
};

}  // namespace pairkit
