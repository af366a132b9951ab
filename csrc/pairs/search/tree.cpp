#include "pairs/search/tree.h"

#include "base/pages.h"
#include "pairs/search/pivot.h"

namespace pairkit {
namespace {

// Lists the places in [begin, end) that pass a test, without a branch. `to` has room for all.
template <class Test>
PK_INLINE int64_t list_places(int64_t begin, int64_t end, uint32_t* to, Test test) {
  int64_t count = 0;
#pragma GCC unroll 4
  for (int64_t i = begin; i < end; ++i) to[count] = uint32_t(i), count += test(i);
  return count;
}

}  // namespace

template <class T>
void Tree<T>::build(const Distinct& rows, const Matrix& matrix, Reading reading, int64_t d, const T* scales,
                    const Crew& all) {
  const Crew crew = all.for_work(double(rows.size()) * 30);
  d_ = d, scales_ = scales;
  gather(rows, matrix, reading, crew);
  if (count_ == 0) return;
  Buffer<uint32_t> misplaced;
  misplaced_ = misplaced.reserve(count_);
  boxes_.reserve(2 * root().leaves() * 2 * d);
  // The first levels go one at a time, until each shard has a few subtrees.
  std::vector<Node> level{root()};
  while (crew.shards > 1 && std::ssize(level) < 2 * crew.shards && level.back().leaves() > 1) {
    crew.share(std::ssize(level), 1, [&](int64_t i, int64_t) { divide(level[i]); });
    std::vector<Node> next;
    for (const Node& node : level) next.insert(next.end(), {node.left(), node.right()});
    level = std::move(next);
  }
  crew.share(std::ssize(level), 1, [&](int64_t i, int64_t) { grow(level[i], crew.team); });
}

template <class T>
void Tree<T>::gather(const Distinct& rows, const Matrix& matrix, Reading reading, const Crew& crew) {
  const int64_t size = rows.size(), d = d_;
  // An odd number of leaves keeps the features out of each other's cache sets.
  stride_ = (ceil_div(size, kLeaf) | 1) * kLeaf;
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(coordinates_.reserve(d * stride_)), d * stride_ * sizeof(T));
  uint32_t* numbers = numbers_.reserve(stride_ + kLanes<uint32_t>);
  std::atomic<bool> has_nan{false};
  crew.share(size, 16 * kMaxSide, [&](int64_t begin, int64_t end) {
    Points<T> points(reading);
    bool is_missing = false;
    for (int64_t first = begin; first < end; first += 256) {
      const int count = int(std::min<int64_t>(end - first, 256));
      rows.load(matrix, first, count, points);
      for (int i = 0; i < count; ++i) numbers[first + i] = uint32_t(rows[first + i]);
      for (int64_t k = 0; k < d; ++k) {
        T* to = column(k) + first;
        for (int i = 0; i < count; ++i) to[i] = points[i][k], is_missing |= to[i] != to[i];
      }
    }
    if (is_missing) has_nan = true;
  });
  count_ = size;
  for (int64_t i = size - 1; i >= 0 && has_nan; --i) {
    bool is_missing = false;
    for (int64_t k = 0; k < d; ++k) is_missing |= column(k)[i] != column(k)[i];
    if (!is_missing) continue;
    std::swap(numbers[i], numbers[--count_]);
    for (int64_t k = 0; k < d; ++k) column(k)[i] = column(k)[count_];
  }
  for (int64_t k = 0; k < d; ++k) std::fill(column(k) + count_, column(k + 1), std::numeric_limits<T>::quiet_NaN());
}

template <class T>
void Tree<T>::grow(const Node& node, Team& team) {
  divide(node);
  if (node.leaves() == 1) return order_leaf(node.begin * kLeaf);
  if (node.leaves() >= 1024) team.advance(0);
  grow(node.left(), team);
  grow(node.right(), team);
}

template <class T>
void Tree<T>::divide(const Node& node) {
  const int64_t begin = node.begin * kLeaf, end = std::min(node.end * kLeaf, count_);
  T* own = const_cast<T*>(box(node));
  find_box(begin, end, own);
  if (node.leaves() > 1) split(begin, node.middle() * kLeaf, end, own);
}

// Where a leaf is several vectors, each should be as compact a group of queries as it can.
template <class T>
void Tree<T>::order_leaf(int64_t begin) {
  const int64_t middle = begin + kLeaf / 2, end = std::min(begin + kLeaf, count_);
  if (kLeaf <= std::max(kLanes<T>, 8) || end <= middle) return;
  T box[2 * kWidestTree];
  find_box(begin, end, box);
  split(begin, middle, end, box);
}

template <class T>
void Tree<T>::find_box(int64_t begin, int64_t end, T* box) const {
  using V = Vec<T>;
  for (int64_t k = 0; k < d_; ++k) {
    V low = splat(kInfinity<T>), high = -low;
    for (const T *at = feature(k) + begin, *last = feature(k) + end; at < last; at += kLanes<T>) {
      low = lesser(load(at), low), high = greater(load(at), high);
    }
    box[2 * k] = fold_lanes(low, [](V a, V b) { return lesser(a, b); });
    box[2 * k + 1] = fold_lanes(high, [](V a, V b) { return greater(a, b); });
  }
}

template <class T>
void Tree<T>::split(int64_t begin, int64_t middle, int64_t end, const T* box) {
  int64_t widest = 0;
  T width = 0;
  for (int64_t k = 0; k < d_; ++k) {
    const T own = (box[2 * k + 1] - box[2 * k]) * (scales_ ? scales_[k] : 1);
    widest = own > width ? k : widest, width = std::max(width, own);
  }
  const T* keys = feature(widest);
  const T pivot = find_pivot(keys + begin, end - begin, middle - begin, box[2 * widest], box[2 * widest + 1]);
  // Only the points on the wrong side move. Those that equal the pivot make up the difference.
  uint32_t *left = misplaced_ + begin, *right = misplaced_ + middle;
  int64_t lefts = list_places(begin, middle, left, [=](int64_t i) { return keys[i] > pivot; });
  int64_t rights = list_places(middle, end, right, [=](int64_t i) { return keys[i] < pivot; });
  for (int64_t i = begin; lefts < rights; ++i) left[lefts] = uint32_t(i), lefts += keys[i] == pivot;
  for (int64_t i = middle; rights < lefts; ++i) right[rights] = uint32_t(i), rights += keys[i] == pivot;
  uint32_t* numbers = numbers_.data();
  const int64_t d = d_, stride = stride_;
  for (int64_t i = 0; i < lefts; ++i) {
    const int64_t a = left[i], b = right[i];
    std::swap(numbers[a], numbers[b]);
    T* values = column(0);
    for (int64_t k = 0; k < d; ++k, values += stride) std::swap(values[a], values[b]);
  }
}

template class Tree<float>;
template class Tree<double>;

}  // namespace pairkit
