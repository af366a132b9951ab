// A tile's points less a centre of its panel, and their squared norms: what the guarded expansion works on.
#pragma once

#include "pairs/outer.h"
#include "pairs/tile.h"

namespace pairkit {

// Points as [feature / kWidth][point][feature % kWidth], for products whose lanes run along the features.
template <class T>
struct PointBlocks {
  static constexpr int kVectors = 2, kWidth = kVectors * kLanes<T>;

  Buffer<T> buffer;
  int64_t points = 0;

  // An odd number keeps one point's blocks out of each other's cache sets.
  void reserve(int count, int64_t d) { buffer.reserve((points = count | 1) * round_up(d, 2 * kWidth)); }
  T* at(int64_t point, int64_t first_feature) const { return buffer.data() + first_feature * points + point * kWidth; }
};

template <class T>
class Centred {
  using V = Vec<T>;
  static constexpr int kLanesOfT = kLanes<T>;

 public:
  explicit Centred(T largest_norm) : largest_norm_(largest_norm) {}

  // With `packs`, it has strips. Otherwise, it puts the columns in blocks.
  void update(const Tile<T>& tile, bool packs) {
    if (panel_ != tile.panel) start_panel(tile);
    if (!std::exchange(packs ? has_strips_ : has_blocks_, true)) packs ? pack_columns(tile) : block_columns(tile);
    if (first_row_ == tile.first_row) return;
    first_row_ = tile.first_row;
    part_ = std::max<int64_t>(part_, tile.rows * kOuterStride<T>);
    T *rows = rows_.reserve(ceil_div(tile.d, kOuterDepth) * part_), *norms = row_norms_.reserve(tile.rows);
    for (int r = 0; r < tile.rows; ++r, rows += kOuterStride<T>)
      norms[r] = centre_point(tile, tile.x[r], [rows, part = part_](uint64_t k) {
        return rows + k / kOuterDepth * part + k % kOuterDepth;
      });
  }

  // Row r from feature k to the next multiple of kOuterDepth, padded with zeros. Rows lie kOuterStride apart.
  const T* row(int r, uint64_t k) const {
    return rows_.data() + k / kOuterDepth * part_ + r * kOuterStride<T> + k % kOuterDepth;
  }
  // The columns, packed for register tiles.
  const T* strips() const { return strips_.data(); }
  const PointBlocks<T>& blocks() const { return blocks_; }
  // Infinite from the largest norm on, so that the guard trusts none of that point's pairs.
  const T* row_norms() const { return row_norms_.data(); }
  const T* column_norms() const { return column_norms_.data(); }

 private:
  void start_panel(const Tile<T>& tile) {
    panel_ = tile.panel;
    first_row_ = -1, has_strips_ = has_blocks_ = false;
    // The extra cache line keeps rows of 2^k bytes out of each other's cache sets.
    const int64_t d = tile.d, stride = stride_ = round_up(d, 4 * kLanesOfT) + 64 / sizeof(T);
    T *centre = centre_.reserve(stride), *scales = scales_.reserve(stride);
    for (int64_t k = 0; k < stride; k += kLanesOfT) {
      store(centre + k, robust_centre<27, T>([&](int i) { return tile.y[i * tile.columns / 27]; }, k, d));
      if (tile.weights) store(scales + k, root(load_features(tile.weights, k, d)));
    }
  }

  void block_columns(const Tile<T>& tile) {
    T* norms = column_norms_.reserve(tile.ld);
    blocks_.reserve(tile.columns, tile.d);
    for (int c = 0; c < tile.columns; ++c)
      norms[c] = centre_point(tile, tile.y[c], [first = blocks_.at(c, 0), points = blocks_.points](int64_t k) {
        return first + k * points;
      });
    std::fill(norms + tile.columns, norms + tile.ld, norms[tile.columns - 1]);
  }

  void pack_columns(const Tile<T>& tile) {
    const int64_t d = tile.d, stride = stride_;
    T *strips = strips_.reserve(tile.ld * d), *norms = column_norms_.reserve(tile.ld);
    T* centred = columns_.reserve(kStrip<T> * stride);
    for (int c = 0; c < tile.ld; c += kStrip<T>) {
      const T* strip[kStrip<T>];
      for (int i = 0; i < kStrip<T>; ++i) {
        norms[c + i] = centre_point(tile, tile.y[std::min(c + i, tile.columns - 1)],
                                    [to = centred + i * stride](int64_t k) { return to + k; });
        strip[i] = centred + i * stride;
      }
      pack(strip, kStrip<T>, kStrip<T>, d, kStrip<T>, strips + c * d);
    }
  }

  // Stores each pair of vectors, up to a multiple of four, at place(its first feature). Returns the squared norm.
  template <class Place>
  T centre_point(const Tile<T>& tile, const T* point, Place place) const {
    const T *centre = centre_.data(), *scales = tile.weights ? scales_.data() : nullptr;
    const int64_t d = tile.d;
    V total{}, carry{};
    const auto group = [&](int64_t first, auto fetch) __attribute__((always_inline)) {
      V squares{};
      PK_UNROLL
      for (int v = 0; v < 4; ++v) {
        const int64_t k = first + v * kLanesOfT;
        V centred = fetch(k) - load(centre + k);
        if (scales) centred *= load(scales + k);
        store(place(first + v / 2 * 2 * kLanesOfT) + v % 2 * kLanesOfT, centred);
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
  int64_t panel_ = -1, first_row_ = -1, stride_ = 0, part_ = 0;
  bool has_strips_ = false, has_blocks_ = false;
  PointBlocks<T> blocks_;
  Buffer<T> centre_, scales_, strips_, rows_, columns_, row_norms_, column_norms_;
};

}  // namespace pairkit
