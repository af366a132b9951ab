// A k-d tree whose leaves are whole vectors of points. Each node is cut at the median of its widest feature, to the
// nearest leaf, so the tree's shape follows from the number of points alone.
#pragma once

#include "pairs/search/distinct.h"

namespace pairkit {

inline constexpr int kLeaf = 16;
// A query's features stay in an array.
inline constexpr int64_t kWidestTree = 16;

// A range of leaves. Nodes are numbered as a walk first meets them.
struct Node {
  int64_t number, begin, end;

  int64_t leaves() const { return end - begin; }
  int64_t middle() const { return (begin + end + 1) / 2; }
  Node left() const { return {number + 1, begin, middle()}; }
  Node right() const { return {number + 2 * (middle() - begin), middle(), end}; }
};

// In one feature. It is 0 where infinities leave it unknown.
template <class V>
PK_INLINE V gap_to_box(V point, V low, V high) {
  return greater(greater(low - point, point - high), V{});
}

template <class T>
class Tree {
 public:
  // `scales` may be null.
  void build(const Distinct& rows, const Matrix& matrix, Reading reading, int64_t d, const T* scales, const Crew& crew);

  // It has no leaves if every point holds NaN.
  Node root() const { return {0, 0, ceil_div(count_, kLeaf)}; }
  // The points in the tree's order, in which each vector of them is close together. Those with NaN come last, and they
  // and the padding are NaN throughout.
  const T* feature(int64_t k) const { return coordinates_.data() + k * stride_; }
  int64_t stride() const { return stride_; }
  const uint32_t* numbers() const { return numbers_.data(); }
  // The least and the greatest of each feature, in turns.
  const T* box(const Node& node) const { return boxes_.data() + node.number * 2 * d_; }
  // The same of the points from the start of a vector to the end of one, or to the last.
  void find_box(int64_t begin, int64_t end, T* box) const;
  // Of the points that hold no NaN.
  int64_t count() const { return count_; }

 private:
  void gather(const Distinct& rows, const Matrix& matrix, Reading reading, const Crew& crew);
  void grow(const Node& node, Team& team);
  void divide(const Node& node);
  void order_leaf(int64_t begin);
  void split(int64_t begin, int64_t middle, int64_t end, const T* box);
  T* column(int64_t k) { return coordinates_.data() + k * stride_; }

  int64_t d_ = 0, count_ = 0, stride_ = 0;
  Buffer<T> coordinates_, boxes_;
  Buffer<uint32_t> numbers_;
  // Only while it is built.
  const T* scales_ = nullptr;
  uint32_t* misplaced_ = nullptr;
};

}  // namespace pairkit
