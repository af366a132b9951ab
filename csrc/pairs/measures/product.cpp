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

  template <class S>
  struct Length {
    S norm, floor;

    S floored() const { return norm < floor ? floor : norm; }
  };

  // The sums of a vector of pairs, or of one pair.
  template <class S>
  struct Angle {
    S dot;
    Length<S> x, y;

    S divisor() const { return x.floored() * y.floored(); }
    S cosine() const {
      const S one = S{} + 1, quotient = dot / divisor();
      return quotient > one ? one : quotient < -one ? -one : quotient;
    }
    // A point's gradient is towards * the other - away * itself.
    S towards(S pull) const { return pull / divisor(); }
    S away(S pull, Length<S> own) const {
      return own.norm > own.floor ? pull * (dot / divisor()) / (own.norm * own.norm) : S{};
    }
  };

  // A pair that is out of range, with each point and its floor multiplied by a power of two that brings it near 1.
  struct Rescaled {
    Angle<double> angle;
    double x_scale, y_scale;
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
      for_each_lane(tile, c, ~is_ordinary(angle), [&](int at) { value[at] = T(rescaled(tile, at).angle.cosine()); });
    }
  }

  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    for (int c = 0; c < tile.columns; c += kLanes<T>) {
      const Angle<V> angle = angle_at(c);
      const V weight = load(pull + c), towards = angle.towards(weight);
      if (to.rows) combine(tile, c, true, weight, towards, angle.away(weight, angle.x), to.rows);
      if (to.columns) combine(tile, c, false, weight, towards, angle.away(weight, angle.y), to.columns);
      const auto fits = is_ordinary(angle) & is_within(magnitude(weight), kOrdinary * kOrdinary);
      for_each_lane(tile, c, ~fits & (weight != T(0)), [&](int at) {
        const Rescaled pair = rescaled(tile, at);
        if (to.rows) combine_rescaled(tile, at, true, pair, pull[at], to.rows);
        if (to.columns) combine_rescaled(tile, at, false, pair, pull[at], to.columns);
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
    return is_within(angle.x.floored(), kOrdinary) & is_within(angle.y.floored(), kOrdinary);
  }
  template <class Visit>
  PK_INLINE static void for_each_lane(const Tile<T>& tile, int first, Bits<V> mask, Visit visit) {
    for (unsigned lanes = lane_mask(mask); lanes; lanes &= lanes - 1) {
      if (first + std::countr_zero(lanes) < tile.columns) visit(first + std::countr_zero(lanes));
    }
  }

  Angle<V> angle_at(int c) const {
    const V floor = splat(T(floor_));
    return {load(dots_.data() + c), {load(x_norms_.data() + c), floor}, {load(y_norms_.data() + c), floor}};
  }

  double scale_of(const Tile<T>& tile, const T* own) const {
    double largest = floor_;
    for (int64_t k = 0; k < tile.d; ++k) largest = std::max<double>(largest, std::abs(own[k * step(tile)]));
    return std::ldexp(1.0, -std::clamp(std::ilogb(largest), -1022, 1022));
  }
  Rescaled rescaled(const Tile<T>& tile, int c) const {
    const T *xs = point(tile, c, true), *ys = point(tile, c, false);
    const double x_scale = scale_of(tile, xs), y_scale = scale_of(tile, ys);
    Vec<double> products{}, squares{}, carries[2] = {};
    for (int64_t at = 0; at < tile.d * step(tile); at += step(tile)) {
      const Vec<double> both{xs[at] * x_scale, ys[at] * y_scale};
      add_compensated(products, carries[0], both * both[1]);
      add_compensated(squares, carries[1], both * both);
    }
    const Length<double> x{std::sqrt(squares[0]), floor_ * x_scale}, y{std::sqrt(squares[1]), floor_ * y_scale};
    return {{products[0], x, y}, x_scale, y_scale};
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
  static void combine_rescaled(const Tile<T>& tile, int c, bool of_x, const Rescaled& pair, double pull, T* to) {
    const T *own = point(tile, c, of_x), *other = point(tile, c, !of_x);
    const double own_scale = of_x ? pair.x_scale : pair.y_scale, other_scale = of_x ? pair.y_scale : pair.x_scale;
    // The exponents are applied last, so that only a gradient that is itself out of range overflows or underflows.
    int exponent = 0;
    const double fraction = std::isfinite(pull) ? std::frexp(pull, &exponent) : pull;
    exponent += std::ilogb(own_scale);
    const double towards = pair.angle.towards(fraction),
                 away = pair.angle.away(fraction, of_x ? pair.angle.x : pair.angle.y);
    to += is_stacked(tile) ? c : c * tile.d;
    for (int64_t at = 0; at < tile.d * step(tile); at += step(tile))
      to[at] = T(std::ldexp(towards * (other[at] * other_scale) - away * (own[at] * own_scale), exponent));
  }

  double floor_;
  Buffer<T> dots_, x_norms_, y_norms_;
};

}  // namespace

PK_MEASURE(dot, DotProduct<T>());
PK_MEASURE(negative_dot, NegativeDot<T>());
PK_MEASURE(similarity, CosineSimilarity<T>(fields.number("floor")));

}  // namespace pairkit
