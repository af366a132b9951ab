// The measures of points that lie on a simplex or a sphere.
#include <numbers>

#include "pairs/measures/squared_sum.h"

namespace pairkit {
namespace {

template <class T, size_t N, class Coefficient>
constexpr std::array<T, N> series(Coefficient coefficient) {
  std::array<T, N> coefficients{};
  for (size_t k = 0; k < N; ++k) coefficients[k] = T(coefficient(double(k)));
  return coefficients;
}

// x log(x / m) + y log(y / m), where m = (x + y) / 2; infinite if either is negative. Its functions are too long
// to gain from being copied into the register tiles.
template <class T>
struct Divergence : Core {
  using V = Vec<T>;
  static constexpr int rows = 1;
  static constexpr bool takes_weights = false;
  // With t = (x - y) / (x + y), the term is (x - y) t times this polynomial in t^2, for |t| <= 1/3.
  static constexpr auto kClose =
      series<T, sizeof(T) == 4 ? 7 : 15>([](double k) { return 0.5 / (k + 1) / (2 * k + 1); });

  __attribute__((noinline)) static V term(V x, V y, V) {
    const V low = lesser(x, y), high = greater(y, x), both = x + y, skew = (x - y) / both;
    // This cancels for close values, which take the series.
    const V apart = mul_add(high, logarithm(2 * high / both), keep(low > T(0), low * logarithm(2 * low / both)));
    const V close = (x - y) * skew * polynomial(skew * skew, kClose);
    return ((x < T(0)) | (y < T(0))) ? splat(kInfinity<T>)
                                     : keep(both != T(0), magnitude(skew) < T(1) / 3 ? close : apart);
  }
  __attribute__((noinline)) static V slope(V x, V y, V) {
    return keep((x > T(0)) & (y >= T(0)), logarithm(2 * x / (x + y)));
  }
  static V slope_y(V x, V y, V aux) { return slope(y, x, aux); }
};

// The root of half the divergence, between rows that sum to 1.
template <class T>
class JensenShannon : public Measure<T> {
  using V = Vec<T>;

  void evaluate(Tile<T>& tile, T* value) override {
    this->reducer_.reduce(Divergence<T>{}, tile, value);
    map_planes(tile.size(), value, [](V sum) { return root(sum / 2); }, value);
  }
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    chain_pull(tile.size(), pull, [](V weight, V r) { return keep(r != T(0), weight / (4 * r)); }, value);
    contract(Divergence<T>{}, tile, pull, to);
  }
};

// The angle between unit vectors, from their chord: that does not cancel for close pairs.
template <class T>
class Arc : public Measure<T> {
  using V = Vec<T>;
  // asin(s) / s as a polynomial in s^2, for s <= 1/2.
  static constexpr auto kArcsine = series<T, sizeof(T) == 4 ? 10 : 24>([](double k) {
    double product = 1;
    for (double i = 1; i <= k; ++i) product *= (2 * i - 1) / (2 * i);
    return product / (2 * k + 1);
  });

  static V angle(V chord_squared) {
    const V sine = lesser(splat(T(1)), root(chord_squared) / 2);
    // asin(s) = pi / 2 - 2 asin(sqrt((1 - s) / 2))
    const auto wide = sine > T(0.5);
    const V reduced = wide ? root((1 - sine) / 2) : sine, arcsine = reduced * polynomial(reduced * reduced, kArcsine);
    return wide ? std::numbers::pi_v<T> - 4 * arcsine : 2 * arcsine;
  }

  MeasureTraits traits() const override { return {.norm = 2}; }

  MeasurePointer<T> key_measure(bool) const override { return Measure<T>::boxed(new SquaredSum<T>()); }
  T key_of(T value) const override {
    return value < std::numbers::pi_v<T> ? T(std::pow(2 * std::sin(value / 2), 2)) : kInfinity<T>;
  }

  void evaluate(Tile<T>& tile, T* value) override {
    squared_.evaluate(tile, tile.plane(chords_));
    map_planes(tile.size(), value, angle, chords_.data());
  }
  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    const auto chain = [](V weight, V s) { return keep(~((s == T(0)) | (s >= T(4))), weight / root(s * (4 - s))); };
    chain_pull(tile.size(), pull, chain, chords_.data());
    squared_.differentiate(tile, chords_.data(), pull, to);
  }

  SquaredSum<T> squared_{false};
  Buffer<T> chords_;
};

}  // namespace

PK_MEASURE(jensenshannon, JensenShannon<T>());
PK_MEASURE(arc, Arc<T>());

}  // namespace pairkit
