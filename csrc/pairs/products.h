// The gradients of sum w |x - y|^2 as matrix products of centred points: 2 (x sum(w) - sum(w y)) for a row, and
// likewise for a column. That is two multiply-adds per feature instead of three operations. For a pair that the
// expansion trusts, |x| + |y| < 2.5 |x - y|, so the sums' 15 eps grow to 37 of the 64 allowed.
//
// A tile's rows meet a whole panel. But its columns meet too few rows to repay moving their sums, so their weights are
// gathered over several tiles first.
#pragma once

#include <vector>

#include "pairs/centred.h"
#include "pairs/contract.h"
#include "pairs/outer.h"
#include "pairs/totals.h"

namespace pairkit {

template <class T>
class Products {
 public:
  // It gathers up to `height` rows. A side whose totals are null is not computed.
  Products(Totals<T>* rows, Totals<T>* columns, int height) : rows_(rows), columns_(columns), height_(height) {}

  void begin_tile(const Tile<T>& tile, Place at);
  // Where the tile's weights go, kOuterStride apart: those of the pairs that the expansion trusts, and 0 for the
  // others.
  T* lines(const Tile<T>& tile) { return weights_.reserve(tile.rows * kStride); }
  // Takes the tile, whose weights have been written. The doubtful pairs come row by row, and are reordered.
  void take(const Tile<T>& tile, const Centred<T>& centred, std::vector<Position>& doubtful, const T* pull);
  // Adds what it has gathered to the columns, as it must before the panel ends. A column may be added to many times.
  void flush();

  // The most rows in a tile.
  static constexpr int kBand = 48;

 private:
  static constexpr int kStride = kOuterStride<T>, kVectors = PointBlocks<T>::kVectors, kBlock = PointBlocks<T>::kWidth;
  // The points in a register tile, and the features that are added to the totals at once.
  static constexpr int kCount = kRegisters * 3 / 8, kChunk = 512 / sizeof(T);

  // Some points of one side, against the first `depth` of the other's.
  struct Band {
    const T* weights;  // a line for each point
    const PointBlocks<T>&own, &other;
    int first_own, count, depth;
    // In a triangle, point i's weights are 0 before i + `zeros_before`, and from i + `zeros_from` on.
    int64_t zeros_before, zeros_from;
  };

  template <class Take>
  void total_by(int Position::* point, const Tile<T>& tile, const std::vector<Position>& pairs, const T* pull,
                Take take);
  void add_band(const Band& band, Totals<T>& totals, int64_t first_point, const T* const* repairs);
  void multiply(const Band& band, const T* weight_sums, int64_t feature, T* to);

  Totals<T>*rows_, *columns_;
  bool is_triangle_ = false;
  int height_, width_ = 0, count_ = 0;
  int64_t d_ = 0, first_row_ = 0, first_column_ = 0;
  Place at_{};
  Buffer<T> weights_, gathered_, repairs_, sums_;
  PointBlocks<T> x_;
  const PointBlocks<T>* y_ = nullptr;
  Ahead ahead_, *next_tile_ = nullptr;
};

}  // namespace pairkit
