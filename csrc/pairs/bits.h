// Points as rows of bits, and the number of them that differ in each pair of a tile.
#pragma once

#include "pairs/tile.h"

namespace pairkit {

// A row's bits fill whole words of 8 bytes, with 0 after the last.
constexpr int64_t packed_bytes(Reading reading, int64_t d) {
  return round_up(reading == Reading::kBytes ? d : ceil_div(d, 8), 8);
}

// Packs the first row of a matrix.
void pack_bits(const Matrix& row, Reading reading, int64_t d, uint8_t* to);

template <class T>
class BitCounter {
 public:
  explicit BitCounter(Reading reading) : reading_(reading) {}

  // Fills the plane `differing`.
  void count(Tile<T>& tile, T* differing);
  // After that: the ones in each of the tile's points, with the last repeated to a whole line.
  const T* x_ones(const Tile<T>& tile) { return x_.ones(tile.x_count(), tile.ld); }
  const T* y_ones(const Tile<T>& tile) { return y_.ones(tile.columns, tile.ld); }

 private:
  class Side {
   public:
    void load(const Points<T>& points, int count, Reading reading, int64_t d);
    const uint8_t* const* rows() const { return rows_.data(); }
    const T* ones(int count, int ld);

   private:
    int64_t bytes_ = 0;
    bool has_ones_ = false;
    Buffer<const uint8_t*> rows_;
    Buffer<uint8_t> packed_;
    Buffer<T> ones_;
  };

  Reading reading_;
  int64_t panel_ = -1;
  Side x_, y_;
  Buffer<uint8_t> by_word_;  // the columns, as [column / lanes][word][column % lanes]
};

}  // namespace pairkit
