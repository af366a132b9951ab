// A cache-sized block of pairs: some rows against a panel of columns. Stages pass it along, and keep their
// per-pair numbers in planes of `rows` lines of `ld` elements.
#pragma once

#include "pairs/ahead.h"
#include "pairs/points.h"
#include "pairs/stack.h"

namespace pairkit {

enum class Layout {
  kAcross,   // lanes run across columns, which are packed transposed: any d vectorises, with no horizontal sums
  kAlong,    // lanes run along features and nothing is packed: for few rows or columns
  kPaired,   // like kAlong, but one line of pairs, with row c against column c
  kStacked,  // lanes run across batch entries: each line is one pair, and each column one entry
};

// Vectors in one line of a register tile, and the columns that they hold.
inline constexpr int kStripVectors = kRegisters / 8;
template <class T>
static constexpr int kStrip = kStripVectors * kLanes<T>;

// With fewer features than this, centring and guarding cost more than the expansion saves.
inline constexpr int64_t kExpansionWidth = 33;

// One vector's worth of points with d < lanes. A small `Most` lets the compiler drop most of the shuffles.
template <int Most, class T>
PK_INLINE void pack_narrow(const T* const* points, int64_t d, T* to, int strip) {
  Vec<T> block[kLanes<T>];
  PK_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) block[i] = load_first(points[i], int(d));
  transpose(block);
  constexpr int most = std::min(Most, kLanes<T>);
  PK_UNROLL
  for (int k = 0; k < most; ++k) {
    if (k < d) store(to + k * strip, block[k]);
  }
}

// Packs points as [column / strip][feature][column % strip]. Columns from `count` to `ld` repeat the last
// one, so that padding never holds a kind of value that the real pairs lack.
template <class T>
void pack(const T* const* points, int count, int ld, int64_t d, int strip, T* to) {
  constexpr int lanes = kLanes<T>;
  for (int c = 0; c < ld; c += lanes) {
    T* first = to + c / strip * strip * d + c % strip;
    if (c >= count) {
      for (int64_t k = 0; k < d; ++k) store(first + k * strip, splat(points[count - 1][k]));
      continue;
    }
    const T* group[lanes];
    for (int i = 0; i < lanes; ++i) group[i] = points[std::min(c + i, count - 1)];
    if (d >= lanes) {
      copy_transposed<T>([&](int64_t i) { return group[i]; }, lanes, d, lines(first, strip));
      continue;
    }
    d <= 4 ? pack_narrow<4>(group, d, first, strip) : pack_narrow<lanes>(group, d, first, strip);
  }
}

// Where a tile's values go: a plane, or the result itself.
template <class T>
struct Lines {
  T* first = nullptr;
  int64_t stride = 0;
  int columns = 0;  // nothing past these may be written
};

template <class T>
struct Tile {
  Layout layout;
  bool triangle = false;  // only pairs with row <= column count
  bool expands = false;   // squared distances may take the guarded expansion
  int64_t d;
  int64_t first_row = 0, first_column = 0;
  int rows = 0, columns = 0, ld = 0;
  int64_t panel = 0;  // changes whenever the columns do, so that stages can cache what depends on them
  Points<T> x, y;
  Stack<T> stack;  // in their place, in Layout::kStacked
  const T* weights = nullptr;
  // In a contraction, a pair of weight 0 adds 0 even if its points hold NaN. A matrix product is not so kind.
  bool masks = true;
  mutable Ahead ahead;

  Tile(Layout layout, int64_t d, Reading reading = Reading::kValues) : layout(layout), d(d), x(reading), y(reading) {}

  void start_panel(int64_t first, int count) {
    first_column = first;
    columns = count;
    ld = int(round_up(count, layout == Layout::kAcross ? kStrip<T> : 2 * kLanes<T>));
    ++panel;
  }
  void load_columns(const Matrix& points, int64_t first, int count) {
    start_panel(first, count);
    y.load(points, first, count, d);
  }
  void load_rows(const Matrix& points, int64_t first, int count) {
    first_row = first;
    rows = count;
    x.load(points, first, count, d);
  }

  // Becomes another tile's pairs, with d of its features from `first` on.
  void view(const Tile& whole, int64_t first) {
    if (std::exchange(panel, whole.panel) != whole.panel) y.point_into(whole.y, first, whole.columns);
    x.point_into(whole.x, first, whole.rows);
    triangle = whole.triangle, expands = whole.expands && d >= kExpansionWidth;
    first_row = whole.first_row, first_column = whole.first_column;
    rows = whole.rows, columns = whole.columns, ld = whole.ld;
    weights = whole.weights ? whole.weights + first : nullptr;
  }

  // On a line, every p-norm is |x - y|.
  bool is_line() const { return d == 1 && !weights; }

  int size() const { return rows * ld; }
  T* plane(Buffer<T>& buffer) const { return buffer.reserve(size()); }
  Lines<T> lines_of(T* plane) const { return {plane, ld, ld}; }
  // Which of `x` meets column c in line r.
  int row_of(int r, int c) const { return layout == Layout::kPaired ? c : r; }
  int x_count() const {
    return layout == Layout::kPaired ? columns : layout == Layout::kStacked ? stack.x_points * ld : rows;
  }

  // The column at which line r meets the matrix's diagonal. It may lie outside the tile.
  int64_t diagonal(int r) const { return first_row + r - first_column; }
  // The first column of line r that counts.
  int first_counted(int r) const { return triangle ? int(std::max<int64_t>(diagonal(r), 0)) : 0; }
  // The rows, in whole groups, that hold all that counts of the columns before `end`.
  int rows_counted(int end, int group) const {
    return crosses_diagonal() ? int(std::clamp<int64_t>(round_up(end - diagonal(0), group), 0, rows)) : rows;
  }
  bool crosses_diagonal() const { return triangle && diagonal(rows - 1) >= 0; }

  // Makes a plane ready to be summed over both rows and columns: zeroes its padding and whatever lies below
  // the diagonal, and scales the diagonal, which both sums will meet.
  void trim(T* plane, T diagonal_share) const {
    for (int r = 0; r < rows && (columns < ld || crosses_diagonal()); ++r) {
      T* line = plane + r * ld;
      std::fill(line + columns, line + ld, T(0));
      if (!triangle || diagonal(r) < 0) continue;
      std::fill(line, line + diagonal(r), T(0));
      line[diagonal(r)] = diagonal_share == 0 ? T(0) : line[diagonal(r)] * diagonal_share;
    }
  }

  // Whether a coordinate is NaN, or so large that a product of differences could overflow.
  bool has_wild_points() {
    if (x.are_bits()) return true;
    if (std::exchange(inspected_panel_, panel) != panel) wild_panel_ = any_wild(y, columns);
    return wild_panel_ || any_wild(x, rows);
  }

  // The columns packed for register tiles, and packed as one line per feature.
  const T* strips() { return packed(strips_, kStrip<T>); }
  const T* by_feature() { return packed(by_feature_, ld); }

 private:
  bool any_wild(const Points<T>& points, int count) const {
    if (points.gapless()) return any_wild(points[0], count * d);
    return std::any_of(points.data(), points.data() + count, [&](const T* point) { return any_wild(point, d); });
  }
  static bool any_wild(const T* values, int64_t count) {
    constexpr T limit = sizeof(T) == 4 ? T(0x1p62) : T(0x1p510);
    Bits<Vec<T>> tame = magnitude(load_first(values + count - count % kLanes<T>, int(count % kLanes<T>))) < limit;
    for (int64_t i = 0; i + kLanes<T> <= count; i += kLanes<T>) tame &= magnitude(load(values + i)) < limit;
    return lane_mask(~tame) != 0;
  }

  int64_t inspected_panel_ = -1;
  bool wild_panel_ = false;

  struct Packing {
    Buffer<T> buffer;
    int64_t panel = -1;
  };
  const T* packed(Packing& packing, int strip) {
    if (packing.panel != panel) pack(y.data(), columns, ld, d, strip, packing.buffer.reserve(ld * d));
    packing.panel = panel;
    return packing.buffer.data();
  }
  Packing strips_, by_feature_;
};

// to[i] = map(from[i]...) over whole planes, a vector at a time.
template <class T, class Map, class... From>
PK_INLINE void map_planes(int size, T* to, Map map, const From*... from) {
  for (int i = 0; i < size; i += kLanes<T>) store<T>(to + i, map(load(from + i)...));
}

}  // namespace pairkit
