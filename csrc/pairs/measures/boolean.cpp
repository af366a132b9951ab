// The measures of points whose coordinates are all 0 or 1. Each is a quotient of the pair's table: the weights of
// the features that are 1 in both points, in x only, in y only and in neither.
#include <array>

#include "pairs/measures/further_pass.h"
#include "pairs/measures/measure.h"

namespace pairkit {
namespace {

enum Cell { kBoth, kOnlyX, kOnlyY, kNeither, kCells };

// 1 where a feature belongs in the cell. It needs weights, as only those make it 0 in a tail's padding.
template <class T>
struct InCell : Core {
  using V = Vec<T>;
  static constexpr int rows = 2;
  T x_absent, y_absent;

  explicit InCell(int cell)
      : x_absent(cell == kOnlyY || cell == kNeither), y_absent(cell == kOnlyX || cell == kNeither) {}
  V term(V x, V y, V) const { return keep(x != x_absent, magnitude(y - y_absent)); }
  V slope(V, V, V) const { return V{}; }
};

// The factors of the features that are 1 in both points, in one, and in neither.
struct Factors {
  int both, one, neither;

  int of(int cell) const { return cell == kBoth ? both : cell == kNeither ? neither : one; }
};

struct Quotient {
  Factors top{}, bottom{};
  bool zero_by_zero_is_zero = false;
  // 2 (x only)(y only) / ((both)(neither) + (x only)(y only)), in place of the factors.
  bool is_yule = false;
};

template <class T>
class Boolean : public Measure<T> {
  using V = Vec<T>;
  using Needs = typename Measure<T>::Needs;
  using Table = std::array<V, kCells>;

 public:
  explicit Boolean(Quotient quotient) : quotient_(quotient) {}

  void evaluate(Tile<T>& tile, T* value) override {
    if (!tile.weights) return evaluate_by_counts(tile, value);
    weigh_cells(tile);
    for (int i = 0; i < tile.size(); i += kLanes<T>) store(value + i, finish(table_at(i)));
  }

  // Only the weights have a derivative.
  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    if (to.rows) std::fill_n(to.rows, tile.x_count() * tile.d, T(0));
    if (!to.weights) return;
    std::fill_n(to.weights, tile.d, T(0));
    weigh_cells(tile);
    T* share = tile.plane(share_);
    for (int cell = 0; cell < kCells; ++cell) {
      for (int i = 0; i < tile.size(); i += kLanes<T>) store(share + i, load(pull + i) * slope(table_at(i), cell));
      further_.add(tile, {.weights = to.weights},
                   [&](const Partials<T>& own) { contract(InCell<T>(cell), tile, share, own); });
    }
  }
  Needs needs() const override { return Needs::kNothing; }

 private:
  PK_INLINE static V combined(const Table& table, Factors by) {
    return table[kBoth] * T(by.both) + (table[kOnlyX] + table[kOnlyY]) * T(by.one) + table[kNeither] * T(by.neither);
  }
  PK_INLINE V bottom(const Table& table) const {
    if (!quotient_.is_yule) return combined(table, quotient_.bottom);
    return table[kBoth] * table[kNeither] + table[kOnlyX] * table[kOnlyY];
  }
  PK_INLINE V finish(const Table& table) const {
    const V top = quotient_.is_yule ? 2 * table[kOnlyX] * table[kOnlyY] : combined(table, quotient_.top);
    const V value = top / bottom(table);
    return quotient_.zero_by_zero_is_zero ? keep(top != T(0), value) : value;
  }
  V slope(const Table& table, int cell) const {
    const V value = finish(table), divisor = bottom(table);
    const V change = quotient_.is_yule ? (T(cell == kOnlyX || cell == kOnlyY ? 2 : 0) - value) * table[kNeither - cell]
                                       : T(quotient_.top.of(cell)) - value * T(quotient_.bottom.of(cell));
    return keep(divisor != T(0), change / divisor);
  }

  // Each cell has a pass of its own, as a difference of weighted sums would not be exactly 0 for an empty one.
  void weigh_cells(Tile<T>& tile) {
    for (int cell = 0; cell < kCells; ++cell) this->reducer_.reduce(InCell<T>(cell), tile, tile.plane(cells_[cell]));
  }
  Table table_at(int i) const {
    return {load(cells_[0].data() + i), load(cells_[1].data() + i), load(cells_[2].data() + i),
            load(cells_[3].data() + i)};
  }

  // Counts are exact, so one dot product and each point's number of ones give the whole table.
  void evaluate_by_counts(Tile<T>& tile, T* value) {
    dot_.evaluate(tile, value);
    if (counted_panel_ != tile.panel) count_ones(tile.y.data(), tile.columns, tile, y_ones_);
    counted_panel_ = tile.panel;
    const T* x_ones = count_ones(tile.x.data(), tile.x_count(), tile, x_ones_);
    for (int r = 0; r < tile.rows; ++r, value += tile.ld) {
      for (int c = 0; c < tile.ld; c += kLanes<T>) {
        const V x = tile.layout == Layout::kPaired ? load(x_ones + c) : splat(x_ones[r]);
        const V both = load(value + c), only_y = load(y_ones_.data() + c) - both;
        store(value + c, finish({both, x - both, only_y, T(tile.d) - x - only_y}));
      }
    }
  }
  static const T* count_ones(const T* const* points, int count, const Tile<T>& tile, Buffer<T>& counts) {
    const int64_t d = tile.d, size = std::max(count, tile.ld);
    T* to = counts.reserve(size);
    for (int i = 0; i < count; ++i) {
      V even{}, odd{};
      int64_t k = 0;
      for (; k + 2 * kLanes<T> <= d; k += 2 * kLanes<T>) {
        even += load(points[i] + k), odd += load(points[i] + k + kLanes<T>);
      }
      for (; k < d; k += kLanes<T>) even += load_first(points[i] + k, int(std::min<int64_t>(d - k, kLanes<T>)));
      to[i] = sum_lanes(even + odd);
    }
    // A tile's padding repeats its last pair.
    std::fill(to + count, to + size, to[count - 1]);
    return to;
  }

  const Quotient quotient_;
  Plain<T, Dot> dot_;
  int64_t counted_panel_ = -1;
  Buffer<T> cells_[kCells], share_, x_ones_, y_ones_;
  FurtherPass<T> further_;
};

}  // namespace

PK_MEASURE(dice, Boolean<T>({.top = {0, 1, 0}, .bottom = {2, 1, 0}}));
PK_MEASURE(jaccard, Boolean<T>({.top = {0, 1, 0}, .bottom = {1, 1, 0}, .zero_by_zero_is_zero = true}));
PK_MEASURE(rogerstanimoto, Boolean<T>({.top = {0, 2, 0}, .bottom = {1, 2, 1}}));
PK_MEASURE(russellrao, Boolean<T>({.top = {0, 1, 1}, .bottom = {1, 1, 1}}));
PK_MEASURE(sokalsneath, Boolean<T>({.top = {0, 2, 0}, .bottom = {1, 2, 0}}));
PK_MEASURE(yule, Boolean<T>({.zero_by_zero_is_zero = true, .is_yule = true}));

}  // namespace pairkit
