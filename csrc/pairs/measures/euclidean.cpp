// The measures that are functions of the squared Euclidean distance.
#include "pairs/measures/expansion.h"
#include "pairs/measures/scaled_norm.h"

namespace pairkit {
namespace {

template <class T>
struct Range;
// Coordinates and weights within these limits, or zero, give squares that neither overflow nor underflow. A
// sum above `least_sum` cannot have lost digits to underflow; a distance within `quotient` of 1 can divide a
// gradient.
template <>
struct Range<float> {
  static constexpr float least = 0x1p-28f, most = 0x1p40f, weight = 0x1p16f, least_sum = 0x1p-90f, quotient = 0x1p50f;
};
template <>
struct Range<double> {
  static constexpr double least = 0x1p-400, most = 0x1p440, weight = 0x1p100, least_sum = 0x1p-950, quotient = 0x1p400;
};

// sum w (x - y)^2, where overflow and underflow do no harm: inside kernels, and between unit vectors.
template <class T>
class SquaredSum : public Measure<T> {
 public:
  using Needs = typename Measure<T>::Needs;
  explicit SquaredSum(bool expand) : expand_(expand) {}

  void evaluate(Tile<T>& tile, T* value) override {
    if (expand(tile, tile.lines_of(value), false)) return;
    this->reducer_.reduce(Squared{}, tile, value);
  }
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    contract_squares(tile, value, 1, false, pull, to);
  }
  Needs needs() const override { return Needs::kNothing; }

 protected:
  bool expand(Tile<T>& tile, const Lines<T>& to, bool rooted) {
    return expand_ && to.columns == tile.ld && expansion_.evaluate(tile, this->reducer_, to, rooted);
  }
  void contract_squares(Tile<T>& tile, const T* value, T scale, bool rooted, const T* pull, const Partials<T>& to) {
    if (expand_ && value && expansion_.differentiate(tile, value, scale, rooted, pull, to)) return;
    contract(Squared{}, tile, pull, to);
  }

  bool expand_;
  Expansion<T> expansion_{Range<T>::least_sum};
};

// 1 - x.y for unit vectors, as half their squared distance: that does not cancel for close pairs.
template <class T>
class Cosine : public SquaredSum<T> {
  using V = Vec<T>;

 public:
  using SquaredSum<T>::SquaredSum;

  void evaluate(Tile<T>& tile, T* value) override {
    SquaredSum<T>::evaluate(tile, value);
    // Equal rows may have been normalised by sums in different orders, and must still be at distance 0.
    constexpr T noise = 64 * std::numeric_limits<T>::epsilon() * std::numeric_limits<T>::epsilon();
    map_planes(tile.size(), value, [](V s) { return keep(~(s < noise), lesser(splat(T(2)), s / 2)); }, value);
  }
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    map_planes(tile.size(), pull, [](V weight) { return weight / 2; }, pull);
    this->contract_squares(tile, value, 2, false, pull, to);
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

// The distance or its square, at any scale. The usual tile pays only for watching its extremes: the points
// are looked at when a sum is suspect, and the tile is redone with scaling when they are out of range too.
template <class T, bool Root>
class Euclidean : public SquaredSum<T> {
  using V = Vec<T>;
  using Needs = typename Measure<T>::Needs;
  using Limits = Range<T>;

 public:
  using SquaredSum<T>::SquaredSum;

  bool evaluate_into(Tile<T>& tile, const Lines<T>& to) override {
    Finish finish;
    return in_one_pass(tile, to, finish) && stands(finish, tile);
  }

  void evaluate(Tile<T>& tile, T* value) override {
    Finish finish;
    if (!in_one_pass(tile, tile.lines_of(value), finish)) {
      this->reducer_.reduce(Squared{}, tile, value);
      map_planes(tile.size(), value, [&](V sum) { return finish(sum); }, value);
    }
    if (stands(finish, tile)) return;
    // Only suspect pairs change, so that a pair's bits do not depend on what shares its tile.
    const auto mend = [](V plain, V r) {
      const T least = Root ? std::sqrt(Limits::least_sum) : Limits::least_sum;
      return ((plain >= least) & (plain < kInfinity<T>)) ? plain : Root ? r : r * r;
    };
    scaled_.evaluate(tile, tile.plane(quotient_));
    map_planes(tile.size(), value, mend, value, quotient_.data());
  }

  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    if constexpr (!Root) return SquaredSum<T>::differentiate(tile, value, pull, to);
    Outliers<T> distances{1 / Limits::quotient, Limits::quotient};
    T* quotient = tile.plane(quotient_);
    const auto divide = [&](V weight, V r) {
      distances.see(r);
      return keep(r != T(0), weight / (r + r));
    };
    map_planes(tile.size(), quotient, divide, pull, value);
    if (!distances.any()) return this->contract_squares(tile, value, 1, true, quotient, to);
    scaled_.evaluate(tile, quotient);
    scaled_.differentiate(tile, quotient, pull, to);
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

  bool in_one_pass(Tile<T>& tile, const Lines<T>& to, Finish& finish) {
    if (this->expand(tile, to, Root)) {
      for (const T sum : this->expansion_.repaired()) finish.see(splat(sum));
      return true;
    }
    if (!fuses(tile)) return false;
    finish = reduce_fused(Squared{}, tile, finish, to);
    return true;
  }

  bool stands(const Finish& seen, Tile<T>& tile) {
    return !lane_mask((seen.least < Limits::least_sum) | (seen.most == kInfinity<T>)) || !out_of_range(tile);
  }

  bool out_of_range(Tile<T>& tile) {
    const Outliers<T> coordinates{Limits::least, Limits::most};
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

  ScaledNorm<T, ScaledSquare> scaled_{{}, 2};
  Buffer<T> quotient_;
  int64_t checked_panel_ = -1;
  bool panel_out_of_range_ = false;
};

}  // namespace

template <class T>
MeasurePointer<T> make_euclidean(std::string_view name, const MeasureOptions& options) {
  if (name == "euclidean") return std::make_unique<Euclidean<T, true>>(options.expand);
  if (name == "sqeuclidean") return std::make_unique<Euclidean<T, false>>(options.expand);
  if (name == "squared") return std::make_unique<SquaredSum<T>>(options.expand);
  if (name == "cosine") return std::make_unique<Cosine<T>>(options.expand);
  return nullptr;
}
PK_INSTANTIATE_MEASURES(make_euclidean);

}  // namespace pairkit
