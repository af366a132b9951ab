// The Matérn terms, for nu = order + 1/2.
#include <vector>

#include "pairs/terms/function.h"

namespace pairkit {
namespace {

constexpr int kHighestMaternOrder = 20;

// The polynomials of one Matérn order, from the constant term up.
template <class T>
struct MaternSeries {
  std::vector<T> factor, slope;
  // (e^a - factor(a)) / a^2, for a < reach. Every coefficient is positive, so k - 1 comes without
  // cancellation.
  std::vector<T> excess;
  T reach;

  explicit MaternSeries(int order) : reach(T(std::sqrt(0.6 * std::max(2 * order - 1, 1)))) {
    // Coefficient k of the factor is above / (below k!). These are whole numbers, and exact in the leading terms.
    double above = 1, below = 1, factorial = 1, power = 1;
    for (int k = 0; k <= order + 1 || power / factorial > std::numeric_limits<T>::epsilon() / 16; ++k) {
      const double divisor = below * factorial;
      if (k <= order) factor.push_back(T(above / divisor));
      if (k >= 1 && k <= order) slope.push_back(T(-above * k / (divisor * 2 * (2 * order - k))));
      if (k >= 2) excess.push_back(T((below - above) / divisor));
      above *= 2 * std::max(order - k, 0);
      if (k < order) below *= 2 * order - k;
      factorial *= k + 1;
      power *= reach;
    }
  }

  static const MaternSeries& of(int order) {
    static const auto all = [] {
      std::vector<MaternSeries> series;
      for (int i = 0; i <= kHighestMaternOrder; ++i) series.emplace_back(i);
      return series;
    }();
    return all[order];
  }
};

// exp(-a) with a = sqrt(u): Matérn 1/2, whose derivative at 0 does not exist.
template <class T>
struct RoughMaternTerm : Function<T> {
  using V = Vec<T>;
  PK_INLINE Parts<V> parts(V u) const {
    const V a = root(u);
    return {-a, splat(T(1)), keep(a != T(0), T(-0.5) / a), V{}};
  }
};

// factor(a) exp(-a) with a = sqrt(u). Order 0 stands for one that is known only at run time.
template <class T, int Order>
struct MaternTerm : Function<T> {
  using V = Vec<T>;
  static constexpr bool has_factor = true;
  const MaternSeries<T>& series;
  // Copies, which stay in registers whatever is stored.
  std::array<T, Order + 1> own_factor{}, own_slope{};

  explicit MaternTerm(const MaternSeries<T>& series) : series(series) {
    std::copy_n(series.factor.begin(), Order + 1, own_factor.begin());
    std::copy_n(series.slope.begin(), Order, own_slope.begin());
  }

  PK_INLINE static V horner(V a, const T* coefficients, int count) {
    V value = splat(coefficients[count - 1]);
    _Pragma("GCC unroll 2") for (int i = count - 2; i >= 0; --i) value = mul_add(value, a, splat(coefficients[i]));
    return value;
  }
  int order() const { return Order ? Order : int(series.slope.size()); }

  // Here exp(-a) is 0 already; beyond, the polynomial could overflow and make that NaN.
  PK_INLINE static V clamped_root(V u) { return lesser(splat(T(sizeof(T) == 4 ? 800 : 1600)), quick_root(u)); }

  PK_INLINE Parts<V> parts(V u) const {
    const V a = clamped_root(u);
    const V factor = horner(a, Order ? own_factor.data() : series.factor.data(), order() + 1);
    const V slope = horner(a, Order ? own_slope.data() : series.slope.data(), order());
    if constexpr (Order) return {-a, factor, slope, V{}};
    // A high order's factor is so large that exp(-a) would underflow long before their product does.
    const V half = exponential(a * T(-0.5));
    return {a * T(-0.5), factor * half, slope * half, V{}};
  }

  // For logarithms: valid at any distance, as the leading power moves into the exponent.
  PK_INLINE Parts<V> far_parts(V u) const {
    const V a = root(u), unit = lesser(splat(std::numeric_limits<T>::max()), greater(splat(T(1)), a));
    const V scaled = lesser(splat(T(1)), a), shrink = 1 / unit;
    V factor = splat(series.factor[order()]), slope{}, power = splat(T(1));
    for (int k = order() - 1; k >= 0; --k) {
      power *= shrink;
      factor = mul_add(factor, scaled, power * series.factor[k]);
      slope = mul_add(slope, scaled, power * series.slope[k]);
    }
    return {mul_add(logarithm(unit), splat(T(order())), -a), factor, slope, V{}};
  }

  PK_INLINE V minus_one(V u) const {
    const V a = clamped_root(u), decay = exponential(-a);
    const V far = mul_add(horner(a, series.factor.data(), order() + 1), decay, splat(T(-1)));
    const auto near = a < series.reach;
    if (!lane_mask(near)) return far;
    return near ? -u * decay * horner(a, series.excess.data(), int(series.excess.size())) : far;
  }
};

template <class T>
TermPointer<T> matern_of(int64_t order) {
  require(0 <= order && order <= kHighestMaternOrder, "the order of a Matérn term is out of range");
  if (order == 0) return term_of(RoughMaternTerm<T>{});
  const auto& series = MaternSeries<T>::of(int(order));
  if (order == 1) return term_of(MaternTerm<T, 1>(series));
  if (order == 2) return term_of(MaternTerm<T, 2>(series));
  return term_of(MaternTerm<T, 0>(series));
}

}  // namespace

PK_TERM(matern, matern_of<T>(fields.integer("order")));

}  // namespace pairkit
