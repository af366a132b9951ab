// The measures of truth values. Each is a quotient of the pair's table: the weights of the features that are 1 in both
// points, in x only, in y only and in neither. With weights the points must be 0 or 1, and otherwise bits are counted.
#include <array>

#include "pairs/bits.h"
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

  // If not, the number of features that differ settles it.
  bool needs_ones() const { return is_yule || top.both != top.neither || bottom.both != bottom.neither; }
};

template <class T>
class Boolean : public Measure<T> {
  using V = Vec<T>;
  using Needs = typename Measure<T>::Needs;
  using Table = std::array<V, kCells>;

 public:
  Boolean(const Fields& fields, Quotient quotient) : quotient_(quotient), weighted_(fields.tensor("weights")) {}

  MeasureTraits traits() const override {
    return {.reading = weighted_ ? Reading::kValues : Reading::kTruths, .is_exact = true};
  }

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

  // The bits that differ and each point's number of ones give the whole table.
  void evaluate_by_counts(Tile<T>& tile, T* value) {
    bits_.count(tile, value);
    const T d = T(tile.d);
    const int ld = tile.ld;
    const bool is_paired = tile.layout == Layout::kPaired;
    if (!quotient_.needs_ones()) {
      const auto line = [d](Factors by) {
        return [slope = splat(T(by.one - by.both)), start = splat(d * by.both)](V one) {
          return mul_add(one, slope, start);
        };
      };
      const auto quotient = [top = line(quotient_.top), bottom = line(quotient_.bottom)](V one) {
        return top(one) / bottom(one);
      };
      return map_planes(tile.size(), value, quotient, value);
    }
    const T *x_ones = bits_.x_ones(tile), *y_ones = bits_.y_ones(tile);
    for (int r = 0; r < tile.rows; ++r, value += ld) {
      for (int c = 0; c < ld; c += kLanes<T>) {
        const V x = is_paired ? load(x_ones + c) : splat(x_ones[r]), one = load(value + c);
        const V only_x = (one + (x - load(y_ones + c))) * T(0.5), only_y = one - only_x;
        store(value + c, finish({x - only_x, only_x, only_y, d - x - only_y}));
      }
    }
  }

  const Quotient quotient_;
  const bool weighted_;
  BitCounter<T> bits_{Reading::kTruths};
  Buffer<T> cells_[kCells], share_;
  FurtherPass<T> further_;
};

// The number of bits that differ between rows of bytes.
template <class T>
class BitHamming : public Measure<T> {
  using Needs = typename Measure<T>::Needs;

 public:
  static constexpr bool kTakesWeights = false;

  MeasureTraits traits() const override { return {.reading = Reading::kBytes, .is_exact = true}; }

  void evaluate(Tile<T>& tile, T* value) override { bits_.count(tile, value); }
  void differentiate(Tile<T>& tile, const T*, T*, const Partials<T>& to) override {
    if (to.rows) std::fill_n(to.rows, tile.x_count() * tile.d, T(0));
  }
  Needs needs() const override { return Needs::kNothing; }

 private:
  BitCounter<T> bits_{Reading::kBytes};
};

}  // namespace

PK_MEASURE(bit_hamming, BitHamming<T>());
PK_MEASURE(matching, Boolean<T>(fields, {.top = {0, 1, 0}, .bottom = {1, 1, 1}}));
PK_MEASURE(dice, Boolean<T>(fields, {.top = {0, 1, 0}, .bottom = {2, 1, 0}}));
PK_MEASURE(jaccard, Boolean<T>(fields, {.top = {0, 1, 0}, .bottom = {1, 1, 0}, .zero_by_zero_is_zero = true}));
PK_MEASURE(rogerstanimoto, Boolean<T>(fields, {.top = {0, 2, 0}, .bottom = {1, 2, 1}}));
PK_MEASURE(russellrao, Boolean<T>(fields, {.top = {0, 1, 1}, .bottom = {1, 1, 1}}));
PK_MEASURE(sokalsneath, Boolean<T>(fields, {.top = {0, 2, 0}, .bottom = {1, 2, 0}}));
PK_MEASURE(yule, Boolean<T>(fields, {.zero_by_zero_is_zero = true, .is_yule = true}));

}  // namespace pairkit
