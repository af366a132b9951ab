// The measures that are functions of the squared Euclidean distance.
#include <functional>

#include "pairs/measures/scaled_norm.h"
#include "pairs/measures/squared_sum.h"

namespace pairkit {
namespace {

// 1 - x.y for unit vectors, as half their squared distance: that does not cancel for close pairs.
template <class T>
class Cosine : public SquaredSum<T> {
  using V = Vec<T>;

 public:
  // The bound is absolute. Centred norms reach 4, but only a dot product below 2 rounds finely enough: 19 eps.
  explicit Cosine(double floor) : SquaredSum<T>(true, 2), floor_(floor) {}

  MeasureTraits traits() const override {
    return {.is_stationary = true, .stacks = true, .expands = true, .floor = floor_, .norm = 2};
  }

  MeasurePointer<T> key_measure(bool) const override { return Measure<T>::boxed(new SquaredSum<T>()); }
  T key_of(T value) const override { return 2 * value; }

  void evaluate(Tile<T>& tile, T* value) override {
    SquaredSum<T>::evaluate(tile, value);
    // Equal rows may have been normalised by sums in different orders, and must still be at distance 0.
    const T noise = T(2 * floor_);
    map_planes(tile.size(), value, [=](V s) { return keep(~(s < noise), lesser(splat(T(2)), s / 2)); }, value);
  }
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    SquaredSum<T>::differentiate(tile, value, halved(tile, pull), to);
  }
  bool differentiate_into(Tile<T>& tile, const T* value, const T* pull, Products<T>& to) override {
    return this->expansion_.differentiate(tile, value, 2, false, halved(tile, pull), to);
  }

 private:
  T* halved(const Tile<T>& tile, const T* pull) {
    map_planes(tile.size(), tile.plane(halves_), [](V weight) { return weight / 2; }, pull);
    return halves_.data();
  }

  double floor_;
  Buffer<T> halves_;
};

// The same of any rows, which the tile has divided by their lengths.
template <class T>
class CosineOfRows : public Cosine<T> {
  static constexpr double kEpsilon = std::numeric_limits<T>::epsilon();

 public:
  static constexpr bool kNeedsPickedPairs = true, kTakesWeights = false;

  CosineOfRows() : Cosine<T>(32 * kEpsilon * kEpsilon) {}

  MeasureTraits traits() const override {
    MeasureTraits traits = Cosine<T>::traits();
    traits.reading = Reading::kDirections, traits.is_stationary = traits.stacks = false,
    traits.overwrites_columns = true;
    return traits;
  }

  // For directions u and v at distance D, the slope in u is u - v, of which D lies along u.
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    const int64_t d = tile.d;
    const auto turn = [&](const Points<T>& own, const Points<T>& other, int c, T* slopes) {
      if (pull[c] == 0) return void(std::fill_n(slopes, d, T(0)));
      const T *u = own[c], *v = other[c], along = value[c], weight = pull[c];
#pragma omp simd
      for (int64_t k = 0; k < d; ++k) slopes[k] = weight * ((u[k] - v[k]) - along * u[k]);
      own.shrinkage(c).apply(d, slopes);
    };
    for (int c = 0; c < tile.columns; ++c) {
      if (to.rows) turn(tile.x, tile.y, c, to.rows + c * d);
      if (to.columns) turn(tile.y, tile.x, c, to.columns + c * d);
    }
  }
};

// Tracks whether any number is non-zero and below `least`, or above `most`.
template <class T>
struct Outliers {
  using V = Vec<T>;
  T least, most;
  V low = splat(kInfinity<T>), high{};

  void see(V size) {
    // One step down in the bits turns 0 into a NaN, which is passed over.
    low = lesser(V(Bits<V>(size) - 1), low);
    high = greater(size, high);
  }
  bool any() const { return lane_mask((low < least) | (high > most)) != 0; }
  bool among(const T* const* points, int count, int64_t d) {
    for (int i = 0; i < count; ++i) {
      Outliers point{least, most};
      int64_t k = 0;
      for (; k + kLanes<T> <= d; k += kLanes<T>) point.see(magnitude(load(points[i] + k)));
      if (k < d) point.see(magnitude(load_first(points[i] + k, int(d - k))));
      low = lesser(point.low, low), high = greater(point.high, high);
    }
    return any();
  }
};

template <class C>
using Whole = C;

// The distance or its square, at any scale, over the features that `Over` lets a core see. The usual tile pays only
// for watching its extremes: the points are looked at when a sum is suspect, and the tile is redone with scaling
// when they are out of range too.
template <class T, bool Root, template <class> class Over = Whole>
class Euclidean : public SquaredSum<T, Over<Squared>> {
  using V = Vec<T>;
  using Squares = SquaredSum<T, Over<Squared>>;
  using Needs = typename Measure<T>::Needs;
  using Limits = Range<T>;

 public:
  using Squares::Squares;

  MeasureTraits traits() const override {
    return {.is_stationary = true, .stacks = true, .fuses = true, .expands = this->may_expand_, .norm = 2};
  }

  // Squares that overflow or underflow tie. A weight could bring them back into range.
  MeasurePointer<T> key_measure(bool weighted) const override {
    return weighted ? Measure<T>::boxed(new Euclidean<T, false>()) : Measure<T>::boxed(new SquaredSum<T>());
  }
  T key_of(T value) const override { return Root ? value * value : value; }
  bool finish_keys(T* keys, int64_t count) const override {
    for (T* at = keys; at < keys + count; at += kLanes<T>) {
      const V value = Root ? quick_root(load(at)) : load(at);
      store(at, V(Bits<V>(value) | is_suspect(value)));
    }
    return true;
  }

  bool evaluate_into(Tile<T>& tile, const Lines<T>& to) override {
    Finish finish;
    return in_one_pass(tile, to, finish) && stands(finish, tile, to);
  }

  void evaluate(Tile<T>& tile, T* value) override {
    if (Root && std::is_same_v<Over<Squared>, Squared> && tile.is_line())
      return this->reducer_.reduce(Absolute{}, tile, value);
    Finish finish;
    if (!in_one_pass(tile, tile.lines_of(value), finish)) {
      this->reducer_.reduce(Over<Squared>{}, tile, value);
      map_planes(tile.size(), value, [&](V sum) { return finish(sum); }, value);
    }
    if (stands(finish, tile, tile.lines_of(value))) return;
    // Only suspect pairs change, so that a pair's bits do not depend on what shares its tile.
    const auto mend = [](V plain, V r) { return is_suspect(plain) ? (Root ? r : r * r) : plain; };
    scaled_.evaluate(tile, tile.plane(quotient_));
    map_planes(tile.size(), value, mend, value, quotient_.data());
  }

  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    if constexpr (!Root) return Squares::differentiate(tile, value, pull, to);
    T* quotient = tile.plane(quotient_);
    if (divide(tile.size(), pull, value, quotient)) return Squares::differentiate(tile, value, quotient, to);
    scaled_.evaluate(tile, quotient);
    scaled_.differentiate(tile, quotient, pull, to);
  }

  bool differentiate_into(Tile<T>& tile, const T* value, const T* pull, Products<T>& to) override {
    if constexpr (!Root) return Squares::differentiate_into(tile, value, pull, to);
    T* quotient = tile.plane(quotient_);
    return divide(tile.size(), pull, value, quotient) &&
           this->expansion_.differentiate(tile, value, 1, true, quotient, to);
  }

  Needs needs() const override { return Root ? Needs::kValue : Needs::kNothing; }

 private:
  struct Finish {
    V least = splat(kInfinity<T>), most{};
    PK_INLINE void see(V sum) { least = lesser(sum, least), most = greater(sum, most); }
    PK_INLINE V operator()(V sum) {
      see(sum);
      return Root ? quick_root(sum) : sum;
    }
  };

  static Bits<V> is_suspect(V value) {
    // NaN may be a weight of 0 times a square that overflowed.
    return ~((value >= (Root ? std::sqrt(Limits::least_sum) : Limits::least_sum)) & (value < kInfinity<T>));
  }

  // to = pull / 2r. Returns false if a distance or a quotient is out of range, though a gradient may not be.
  static bool divide(int size, const T* pull, const T* value, T* to) {
    Outliers<T> distances{1 / Limits::quotient, Limits::quotient};
    V steepest{};
    const auto quotient = [&](V weight, V distance) {
      const V r = if_pulled<true>(weight, distance), result = keep(r != T(0), weight / (r + r));
      distances.see(r);
      steepest = greater(magnitude(result), steepest);
      return result;
    };
    map_planes(size, to, quotient, pull, value);
    // The contraction may multiply a quotient by a feature's weight before its difference.
    if (distances.any() || lane_mask(steepest > std::numeric_limits<T>::max() / 1024)) return false;
    // Nearer than this, only a pull that is almost subnormal itself can underflow. A softmax gives many of those.
    constexpr T kFar = 0x1p16;
    if (!lane_mask(distances.high > kFar)) return true;
    Bits<V> lost{};
    for (int i = 0; i < size; i += kLanes<T>) {
      const auto underflowed = magnitude(load(to + i)) < std::numeric_limits<T>::min();
      lost |= underflowed & (load(pull + i) != T(0)) & (load(value + i) > kFar);
    }
    return !lane_mask(lost);
  }

  bool in_one_pass(Tile<T>& tile, const Lines<T>& to, Finish& finish) {
    if (this->expand(tile, to, Root)) {
      for (const T sum : this->expansion_.repaired()) finish.see(splat(sum));
      return true;
    }
    if (!fuses(tile.layout, tile.d, tile.weights)) return false;
    finish = reduce_fused(Over<Squared>{}, tile, finish, to);
    return true;
  }

  bool stands(const Finish& seen, Tile<T>& tile, const Lines<T>& values) {
    if (!lane_mask((seen.least < Limits::least_sum) | (seen.most == kInfinity<T>))) return true;
    if (tile.layout == Layout::kStacked) return !out_of_range(tile);
    // One set's diagonal is the usual suspect, and takes less time to clear than wide points do.
    if (tile.d > kChain && suspects_are_equal_rows(tile, values, false)) return true;
    return !out_of_range(tile) || suspects_are_equal_rows(tile, values, true);
  }

  // Embeddings often have one tiny feature, beside which a row's distance from itself looks like an underflow.
  static bool suspects_are_equal_rows(const Tile<T>& tile, const Lines<T>& values, bool or_copies) {
    for (int r = 0; r < tile.rows; ++r) {
      const T* line = values.first + r * values.stride;
      const auto equal = [&](int first, unsigned lanes) {
        for (; lanes; lanes &= lanes - 1) {
          const int c = first + std::countr_zero(lanes);
          const T *x = tile.x[tile.row_of(r, c)], *y = tile.y[c];
          if (x != y && (!or_copies || std::memcmp(x, y, tile.d * sizeof(T)))) return false;
        }
        return true;
      };
      int c = tile.first_counted(r);
      for (; c + kLanes<T> <= tile.columns; c += kLanes<T>) {
        if (!equal(c, lane_mask(is_suspect(load(line + c))))) return false;
      }
      const int rest = tile.columns - c;
      if (!equal(c, lane_mask(is_suspect(load_first(line + c, rest))) & ((1u << rest) - 1))) return false;
    }
    return true;
  }

  bool out_of_range(Tile<T>& tile) {
    const Outliers<T> coordinates{Limits::least, Limits::most};
    if (tile.layout == Layout::kStacked) {
      return Outliers<T>(coordinates).among(&tile.stack.x, 1, tile.stack.x_points * tile.d * tile.ld) ||
             Outliers<T>(coordinates).among(&tile.stack.y, 1, tile.stack.y_points * tile.d * tile.ld);
    }
    if (checked_panel_ != tile.panel) {
      checked_panel_ = tile.panel;
      panel_out_of_range_ =
          Outliers<T>(coordinates).among(tile.y.data(), tile.columns, tile.d) ||
          Outliers<T>{1 / Limits::weight, Limits::weight}.among(&tile.weights, tile.weights ? 1 : 0, tile.d);
    }
    // Such rows are among the columns.
    if (tile.triangle && tile.diagonal(0) >= 0) return panel_out_of_range_;
    return panel_out_of_range_ || Outliers<T>(coordinates).among(tile.x.data(), tile.x_count(), tile.d);
  }

  ScaledNorm<T, Over<ScaledSquare>, Over<Largest>> scaled_{{}, 2};
  Buffer<T> quotient_;
  int64_t checked_panel_ = -1;
  bool panel_out_of_range_ = false;
};

// 1 where a feature is NaN in either point
struct Missing : Core {
  static constexpr bool takes_weights = false;
  template <class V>
  V term(V x, V y, V) const {
    return keep((x != x) | (y != y), splat(Lane<V>(1)));
  }
};

// The distance over the features that both points have, scaled up to all d. With none it is 0 * inf.
template <class T>
class NanEuclidean : public Measure<T> {
  using V = Vec<T>;

  void evaluate(Tile<T>& tile, T* value) override {
    T *partial = tile.plane(partial_), *factor = tile.plane(factor_);
    present_.evaluate(tile, partial);
    this->reducer_.reduce(Missing{}, tile, factor);
    map_planes(tile.size(), factor, [d = T(tile.d)](V missing) { return root(d / (d - missing)); }, factor);
    map_planes(tile.size(), value, std::multiplies<V>{}, partial, factor);
  }
  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    chain_pull(tile.size(), pull, std::multiplies<V>{}, factor_.data());
    present_.differentiate(tile, partial_.data(), pull, to);
  }

  Euclidean<T, true, Present> present_{false};
  Buffer<T> partial_, factor_;
};

}  // namespace

PK_MEASURE(euclidean, Euclidean<T, true>());
PK_MEASURE(sqeuclidean, Euclidean<T, false>());
PK_MEASURE(nan_euclidean, NanEuclidean<T>());
PK_MEASURE(squared, SquaredSum<T>());
PK_MEASURE(cosine_of_rows, CosineOfRows<T>());
PK_MEASURE(cosine, Cosine<T>(fields.number("floor")));

}  // namespace pairkit
