// The p-norms other than p = 2, and their formula below p = 0.
#include "pairs/measures/scaled_norm.h"

namespace pairkit {
namespace {

template <class T>
class Cityblock : public Plain<T, Absolute> {
  MeasureTraits traits() const override { return {.is_stationary = true, .stacks = true, .norm = 1}; }
};

// p = 0
template <class T>
class Differing : public Plain<T, Differs> {
  MeasureTraits traits() const override { return {.is_stationary = true, .stacks = true, .is_exact = true}; }
};

template <class T>
class Chebyshev : public Measure<T> {
  using V = Vec<T>;
  using Needs = typename Measure<T>::Needs;

  MeasureTraits traits() const override {
    return {.is_stationary = true, .stacks = true, .is_exact = true, .norm = kInfinity<double>};
  }

  void evaluate(Tile<T>& tile, T* value) override { this->reducer_.reduce(Largest{}, tile, value); }

  // Ties share the gradient equally.
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    T* ties = tile.plane(ties_);
    this->reducer_.reduce(Ties{}, tile, ties, value);
    const auto share = [](V weight, V count, V largest) { return keep(largest != T(0), weight / count); };
    chain_pull(tile.size(), pull, share, ties, value);
    contract(Ties{}, tile, pull, to, value);
  }
  Needs needs() const override { return Needs::kValue; }

  Buffer<T> ties_;
};

// p > 0
template <class T>
class Minkowski : public ScaledNorm<T, ScaledPower<T>> {
 public:
  explicit Minkowski(double p) : ScaledNorm<T, ScaledPower<T>>(ScaledPower<T>(p), p) {}

  MeasureTraits traits() const override {
    return {.is_stationary = true,
            .stacks = true,
            .error_gain = 1 / std::min(this->p_, 1.0),
            .norm = this->p_ == 2 ? 0 : this->p_};
  }

  void evaluate(Tile<T>& tile, T* value) override {
    tile.is_line() ? this->reducer_.reduce(Absolute{}, tile, value)
                   : ScaledNorm<T, ScaledPower<T>>::evaluate(tile, value);
  }
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    tile.is_line() ? contract(Absolute{}, tile, pull, to)
                   : ScaledNorm<T, ScaledPower<T>>::differentiate(tile, value, pull, to);
  }
};

// Each pair's least |x - y|. No core can find it, as a tail's padding would win.
template <class T>
void find_least(const Tile<T>& tile, T* to) {
  for (int r = 0; r < tile.rows; ++r, to += tile.ld) {
    for (int c = 0; c < tile.columns; ++c) {
      const T *x = tile.x[tile.row_of(r, c)], *y = tile.y[c];
      // NaN counts as -1, so that it wins.
      T least = kInfinity<T>;
      for (int64_t k = 0; k < tile.d; ++k) {
        const T size = std::abs(x[k] - y[k]);
        least = std::min(least, size == size ? size : T(-1));
      }
      to[c] = least < 0 ? std::numeric_limits<T>::quiet_NaN() : least;
    }
    std::fill(to + tile.columns, to + tile.ld, to[tile.columns - 1]);
  }
}

// p = -inf
template <class T>
class Least : public Chebyshev<T> {
  MeasureTraits traits() const override { return {.is_stationary = true}; }

  void evaluate(Tile<T>& tile, T* value) override { find_least(tile, value); }
};

// ScaledPower for p < 0, less the features that are equal.
template <class T>
struct ScaledInversePower : ScaledPower<T> {
  using V = Vec<T>;
  static constexpr bool takes_weights = false;
  using ScaledPower<T>::ScaledPower;
  __attribute__((noinline)) V term(V x, V y, V unit) const { return keep(x != y, ScaledPower<T>::term(x, y, unit)); }
};

// p < 0, where the least difference has the largest term, and is the unit.
template <class T>
class InverseNorm : public ScaledNorm<T, ScaledInversePower<T>> {
  using V = Vec<T>;

 public:
  explicit InverseNorm(double p) : ScaledNorm<T, ScaledInversePower<T>>(ScaledInversePower<T>(p), p) {}

  MeasureTraits traits() const override { return {.is_stationary = true}; }

  void evaluate(Tile<T>& tile, T* value) override {
    T *unit = tile.plane(this->unit_), *sum = tile.plane(this->sum_);
    find_least(tile, unit);
    this->reducer_.reduce(this->core_, tile, sum, unit);
    // A unit of 0 or inf is the answer.
    const auto settled = [](V total, V least) {
      return ((least == T(0)) | (least == kInfinity<T>)) ? splat(T(1)) : total;
    };
    map_planes(tile.size(), sum, settled, sum, unit);
    this->raise(tile, 1 / this->p_, unit, value);
  }
};

}  // namespace

PK_MEASURE(cityblock, Cityblock<T>());
PK_MEASURE(differing, Differing<T>());
PK_MEASURE(chebyshev, Chebyshev<T>());
PK_MEASURE(minkowski, Minkowski<T>(fields.number("p")));
PK_MEASURE(inverse_minkowski, InverseNorm<T>(fields.number("p")));
PK_MEASURE(least, Least<T>());

}  // namespace pairkit
