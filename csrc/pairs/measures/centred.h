// A tile's points less a centre of its panel, and their squared norms: what the guarded expansion works on.
#pragma once

#include "pairs/tile.h"

namespace pairkit {

template <class T>
class Centred {
  using V = Vec<T>;
  static constexpr int kLanesOfT = kLanes<T>;

 public:
  explicit Centred(T largest_norm) : largest_norm_(largest_norm) {}

  void update(const Tile<T>& tile) {
    if (panel_ != tile.panel) start_panel(tile);
    if (first_row_ == tile.first_row) return;
    first_row_ = tile.first_row;
    T *rows = rows_.reserve(tile.rows * stride_), *norms = row_norms_.reserve(tile.rows);
    for (int r = 0; r < tile.rows; ++r) norms[r] = centre_point(tile, tile.x[r], rows + r * stride_);
  }

  // Points lie this far apart in rows() and columns(), and are padded with zeros to whole strips.
  int64_t stride() const { return stride_; }
  const T* rows() const { return rows_.data(); }
  const T* columns(const Tile<T>& tile) {
    if (!std::exchange(has_columns_, true)) {
      T* columns = columns_.reserve(tile.columns * stride_);
      for (int c = 0; c < tile.columns; ++c) centre_point(tile, tile.y[c], columns + c * stride_);
    }
    return columns_.data();
  }
  // Scratch with the layout of rows().
  T* zeroed_rows(const Tile<T>& tile) { return scratch_.zeroed(tile.rows * stride_); }
  // The columns, packed for register tiles.
  const T* strips() const { return strips_.data(); }
  // Infinite from the largest norm on, so that the guard trusts none of that point's pairs.
  const T* row_norms() const { return row_norms_.data(); }
  const T* column_norms() const { return column_norms_.data(); }

 private:
  void start_panel(const Tile<T>& tile) {
    panel_ = tile.panel;
    first_row_ = -1, has_columns_ = false;
    // The extra cache line keeps rows of 2^k bytes out of each other's cache sets.
    const int64_t d = tile.d, stride = stride_ = round_up(d, 4 * kLanesOfT) + 64 / sizeof(T);
    T *centre = centre_.reserve(stride), *scales = scales_.reserve(stride);
    for (int64_t k = 0; k < stride; k += kLanesOfT) {
      store(centre + k, robust_centre<27, T>([&](int i) { return tile.y[i * tile.columns / 27]; }, k, d));
      if (tile.weights) store(scales + k, root(load_features(tile.weights, k, d)));
    }
    T *strips = strips_.reserve(tile.ld * d), *norms = column_norms_.reserve(tile.ld);
    T* centred = columns_.reserve(kStrip<T> * stride);
    for (int c = 0; c < tile.ld; c += kStrip<T>) {
      const T* strip[kStrip<T>];
      for (int i = 0; i < kStrip<T>; ++i) {
        norms[c + i] = centre_point(tile, tile.y[std::min(c + i, tile.columns - 1)], centred + i * stride);
        strip[i] = centred + i * stride;
      }
      pack(strip, kStrip<T>, kStrip<T>, d, kStrip<T>, strips + c * d);
    }
  }

  // Returns the centred point's squared norm.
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
    if (k < d) group(k, [&](int64_t at) { return load_features(point, at, d); });
    const T norm = sum_lanes(total + carry);
    return norm < largest_norm_ ? norm : kInfinity<T>;
  }

  T largest_norm_;
  int64_t panel_ = -1, first_row_ = -1, stride_ = 0;
  bool has_columns_ = false;
  Buffer<T> centre_, scales_, strips_, rows_, columns_, row_norms_, column_norms_, scratch_;
};

}  // namespace pairkit
