// The measures that are built on x.y.
#include "pairs/measures/measure.h"

namespace pairkit {
namespace {

template <class T>
struct DotProduct : Plain<T, Dot> {
  static constexpr bool kIsSimilarity = true;
};

template <class T>
class NegativeDot : public Plain<T, Dot> {
 public:
  static constexpr bool kTakesWeights = false;

  MeasureTraits traits() const override { return {.stacks = true, .is_product = true}; }

  void evaluate(Tile<T>& tile, T* value) override {
    Plain<T, Dot>::evaluate(tile, value);
    negate(tile, value);
  }
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    negate(tile, pull);
    Plain<T, Dot>::differentiate(tile, value, pull, to);
  }

 private:
  // The subtraction gives no -0.
  static void negate(const Tile<T>& tile, T* plane) {
    map_planes(tile.size(), plane, [](Vec<T> v) { return T(0) - v; }, plane);
  }
};

struct LeftSquared : Core {
  auto term(auto x, auto, auto) const { return x * x; }
};
struct RightSquared : Core {
  auto term(auto, auto y, auto) const { return y * y; }
};

// x.y / (max(|x|, floor) max(|y|, floor))
template <class T>
class CosineSimilarity : public Measure<T> {
  using V = Vec<T>;
  // Norms within this factor of 1, and pulls within its square, keep every product below in range.
  static constexpr T kOrdinary = std::is_same_v<T, float> ? T(0x1p30) : T(0x1p250);

  // Its exponent is wide enough for any product of three numbers.
  using Wide = std::conditional_t<std::is_same_v<T, float>, double, long double>;

  // The sums of a vector of pairs, or as Wide those of one pair that is out of range.
  template <class S>
  struct Angle {
    S dot, x_norm, y_norm, floor;

    S floored(S norm) const { return norm < floor ? floor : norm; }
    S divisor() const { return floored(x_norm) * floored(y_norm); }
    S cosine() const {
      const S one = S{} + 1, quotient = dot / divisor();
      return quotient > one ? one : quotient < -one ? -one : quotient;
    }
    // A point's gradient is towards * the other - away * itself.
    S towards(S pull) const { return pull / divisor(); }
    S away(S pull, S own_norm) const {
      return own_norm > floor ? pull * (dot / divisor()) / (own_norm * own_norm) : S{};
    }
  };

 public:
  static constexpr bool kIsSimilarity = true, kNeedsPickedPairs = true;

  explicit CosineSimilarity(double floor) : floor_(floor) {}

  MeasureTraits traits() const override { return {.stacks = true, .overwrites_columns = true}; }

  void evaluate(Tile<T>& tile, T* value) override {
    this->reducer_.reduce(Dot{}, tile, tile.plane(dots_));
    this->reducer_.reduce(LeftSquared{}, tile, tile.plane(x_norms_));
    this->reducer_.reduce(RightSquared{}, tile, tile.plane(y_norms_));
    for (T* norms : {x_norms_.data(), y_norms_.data()})
      map_planes(tile.ld, norms, [](V sum) { return root(sum); }, norms);
    for (int c = 0; c < tile.columns; c += kLanes<T>) {
      const Angle<V> angle = angle_at(c);
      store(value + c, angle.cosine());
      for_each_lane(tile, c, ~is_ordinary(angle), [&](int at) { value[at] = T(wide_angle(tile, at).cosine()); });
    }
  }

  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    for (int c = 0; c < tile.columns; c += kLanes<T>) {
      const Angle<V> angle = angle_at(c);
      const V weight = load(pull + c), towards = angle.towards(weight);
      if (to.rows) combine(tile, c, true, weight, towards, angle.away(weight, angle.x_norm), to.rows);
      if (to.columns) combine(tile, c, false, weight, towards, angle.away(weight, angle.y_norm), to.columns);
      const auto fits = is_ordinary(angle) & is_within(magnitude(weight), kOrdinary * kOrdinary);
      for_each_lane(tile, c, ~fits & (weight != T(0)), [&](int at) {
        const Angle<Wide> wide = wide_angle(tile, at);
        if (to.rows) combine_wide(tile, at, true, wide.towards(pull[at]), wide.away(pull[at], wide.x_norm), to.rows);
        if (to.columns)
          combine_wide(tile, at, false, wide.towards(pull[at]), wide.away(pull[at], wide.y_norm), to.columns);
      });
    }
  }

 private:
  static bool is_stacked(const Tile<T>& tile) { return tile.layout == Layout::kStacked; }
  // Features lie step() apart, in the points and in their gradients.
  static int64_t step(const Tile<T>& tile) { return is_stacked(tile) ? tile.ld : 1; }
  static const T* point(const Tile<T>& tile, int c, bool of_x) {
    return is_stacked(tile) ? (of_x ? tile.stack.x : tile.stack.y) + c : (of_x ? tile.x : tile.y)[c];
  }

  static Bits<V> is_within(V size, T factor) { return (size > 1 / factor) & (size < factor); }
  static Bits<V> is_ordinary(const Angle<V>& angle) {
    return is_within(angle.floored(angle.x_norm), kOrdinary) & is_within(angle.floored(angle.y_norm), kOrdinary);
  }
  template <class Visit>
  PK_INLINE static void for_each_lane(const Tile<T>& tile, int first, Bits<V> mask, Visit visit) {
    for (unsigned lanes = lane_mask(mask); lanes; lanes &= lanes - 1) {
      if (first + std::countr_zero(lanes) < tile.columns) visit(first + std::countr_zero(lanes));
    }
  }

  Angle<V> angle_at(int c) const {
    return {load(dots_.data() + c), load(x_norms_.data() + c), load(y_norms_.data() + c), splat(T(floor_))};
  }
  Angle<Wide> wide_angle(const Tile<T>& tile, int c) const {
    Wide xy = 0, xx = 0, yy = 0;
    for (int64_t k = 0; k < tile.d; ++k) {
      const Wide x = point(tile, c, true)[k * step(tile)], y = point(tile, c, false)[k * step(tile)];
      xy += x * y, xx += x * x, yy += y * y;
    }
    return {xy, std::sqrt(xx), std::sqrt(yy), floor_};
  }

  // One side's gradients, for the vector of pairs from `first` on.
  static void combine(const Tile<T>& tile, int first, bool of_x, V weight, V towards, V away, T* to) {
    const int64_t d = tile.d;
    if (is_stacked(tile)) {
      const T *own = point(tile, first, of_x), *other = point(tile, first, !of_x);
      for (int64_t at = 0; at < d * tile.ld; at += tile.ld)
        store(to + first + at, if_pulled<true>(weight, towards * load(other + at) - away * load(own + at)));
      return;
    }
    for (int lane = 0; lane < kLanes<T> && first + lane < tile.columns; ++lane) {
      const T *own = point(tile, first + lane, of_x), *other = point(tile, first + lane, !of_x), a = towards[lane],
              b = away[lane];
      T* sums = to + (first + lane) * d;
      if (weight[lane] == 0) {
        std::fill_n(sums, d, T(0));
        continue;
      }
#pragma omp simd
      for (int64_t k = 0; k < d; ++k) sums[k] = a * other[k] - b * own[k];
    }
  }
  static void combine_wide(const Tile<T>& tile, int c, bool of_x, Wide towards, Wide away, T* to) {
    const T *own = point(tile, c, of_x), *other = point(tile, c, !of_x);
    to += is_stacked(tile) ? c : c * tile.d;
    for (int64_t at = 0; at < tile.d * step(tile); at += step(tile)) to[at] = T(towards * other[at] - away * own[at]);
  }

  double floor_;
  Buffer<T> dots_, x_norms_, y_norms_;
};

}  // namespace

PK_MEASURE(dot, DotProduct<T>());
PK_MEASURE(negative_dot, NegativeDot<T>());
PK_MEASURE(similarity, CosineSimilarity<T>(fields.number("floor")));

}  // namespace pairkit
