// Farthest point sampling of narrow points. They lie in a tree's order, under boxes that nest a vector at a time. Each
// box knows its point that is farthest from those chosen, and a new choice skips the boxes that lie beyond that.
#pragma once

#include <span>

#include "pairs/search/tree.h"

namespace pairkit {

template <class T>
class Spread {
 public:
  // Fills `chosen`, which is no longer than the set and begins with the first choice. Returns the points that it met.
  int64_t choose(const Matrix& points, int64_t count, int64_t d, const Crew& crew, std::span<int64_t> chosen);

 private:
  using V = Vec<T>;
  using Rows = Bits<V>;
  using Row = Lane<Rows>;
  static constexpr int kWays = kLanes<T>, kBucket = 2 * kLeaf;

  // A box's feature k is at [(box / kWays * 2 d + 2 k + side) * kWays + box % kWays].
  struct Level {
    Buffer<T> boxes, farthest;
    Buffer<Row> rows;
    int64_t count;
  };
  // The square of the farthest distance, and the lowest row that is so far.
  struct Choice {
    T square;
    Row row;
  };

  void build_levels();
  Choice restart(T scale, std::span<const int64_t> chosen);
  Choice take(int64_t row);
  Choice update(int level, int64_t group);
  Choice update_bucket(int64_t bucket);
  static Choice best_of(V squares, Rows rows);
  void add_rest(int64_t count, int64_t done, std::span<int64_t> chosen) const;

  int64_t d_ = 0, padded_ = 0, met_ = 0;
  int top_ = 0;
  T scale_ = 1;
  V newest_[kWidestTree];
  Tree<T> tree_;
  Buffer<T> nearest_;  // each point's squared distance from those chosen, or -1 if it cannot be chosen
  std::vector<Level> levels_;
  Buffer<Row> rows_;
  Buffer<uint32_t> places_;  // of each row
};

}  // namespace pairkit
