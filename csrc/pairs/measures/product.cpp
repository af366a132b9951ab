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

  MeasureTraits traits() const override { return {.is_product = true}; }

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
  // Norms within this factor of 1 keep every product below in range.
  static constexpr T kOrdinary = std::is_same_v<T, float> ? T(0x1p30) : T(0x1p250);

  // Its exponent is wide enough for any product of three numbers.
  using Wide = std::conditional_t<std::is_same_v<T, float>, double, long double>;

  // The sums of one pair. Those out of range are redone as Wide.
  template <class S>
  struct Angle {
    S dot, x_norm, y_norm, floor;

    S divisor() const { return std::max(x_norm, floor) * std::max(y_norm, floor); }
    S cosine() const { return dot / divisor(); }

    // The gradient of the point `own`.
    void differentiate(T pull, const T* own, S own_norm, const T* other, int64_t d, T* to) const {
      if (pull == 0) return void(std::fill_n(to, d, T(0)));
      if constexpr (!std::is_same_v<S, Wide>) {
        if (!(std::abs(pull) > 1 / (kOrdinary * kOrdinary) && std::abs(pull) < kOrdinary * kOrdinary)) {
          return Angle<Wide>{dot, x_norm, y_norm, floor}.differentiate(pull, own, own_norm, other, d, to);
        }
      }
      const S towards = pull / divisor(), away = own_norm > floor ? pull * cosine() / (own_norm * own_norm) : 0;
#pragma omp simd
      for (int64_t k = 0; k < d; ++k) to[k] = T(towards * other[k] - away * own[k]);
    }
  };

 public:
  static constexpr bool kIsSimilarity = true, kNeedsPickedPairs = true;

  explicit CosineSimilarity(double floor) : floor_(floor) {}

  MeasureTraits traits() const override { return {.overwrites_columns = true}; }

  void evaluate(Tile<T>& tile, T* value) override {
    this->reducer_.reduce(Dot{}, tile, tile.plane(dots_));
    this->reducer_.reduce(LeftSquared{}, tile, tile.plane(x_squares_));
    this->reducer_.reduce(RightSquared{}, tile, tile.plane(y_squares_));
    for_each_angle(tile, [&](int c, const auto& angle) { value[c] = std::clamp(T(angle.cosine()), T(-1), T(1)); });
  }

  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    const int64_t d = tile.d;
    for_each_angle(tile, [&](int c, const auto& angle) {
      if (to.rows) angle.differentiate(pull[c], tile.x[c], angle.x_norm, tile.y[c], d, to.rows + c * d);
      if (to.columns) angle.differentiate(pull[c], tile.y[c], angle.y_norm, tile.x[c], d, to.columns + c * d);
    });
  }

 private:
  template <class Visit>
  void for_each_angle(Tile<T>& tile, Visit visit) const {
    const T floor = T(floor_);
    const auto ordinary = [&](T norm) {
      return std::max(norm, floor) > 1 / kOrdinary && std::max(norm, floor) < kOrdinary;
    };
    for (int c = 0; c < tile.columns; ++c) {
      const Angle<T> angle{dots_.data()[c], std::sqrt(x_squares_.data()[c]), std::sqrt(y_squares_.data()[c]), floor};
      if (ordinary(angle.x_norm) && ordinary(angle.y_norm)) {
        visit(c, angle);
        continue;
      }
      Wide xy = 0, xx = 0, yy = 0;
      for (int64_t k = 0; k < tile.d; ++k) {
        const Wide x = tile.x[c][k], y = tile.y[c][k];
        xy += x * y, xx += x * x, yy += y * y;
      }
      visit(c, Angle<Wide>{xy, std::sqrt(xx), std::sqrt(yy), floor_});
    }
  }

  double floor_;
  Buffer<T> dots_, x_squares_, y_squares_;
};

}  // namespace

PK_MEASURE(dot, DotProduct<T>());
PK_MEASURE(negative_dot, NegativeDot<T>());
PK_MEASURE(similarity, CosineSimilarity<T>(fields.number("floor")));

}  // namespace pairkit
