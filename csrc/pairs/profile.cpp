#include "pairs/profile.h"

#include "pairs/terms.h"
#include "pairs/tile.h"

namespace pairkit {
namespace {

template <class T, class Visit>
void with_term(int kind, T shape, Visit visit) {
  if (kind < 0) return visit(PowerTerm<T>{{}, -kind, shape});
  if (kind == kExponential) return visit(ExponentialTerm<T>{});
  if (kind == kRationalQuadratic) return visit(RationalQuadraticTerm<T>{{}, shape});
  if (kind == kNegated) return visit(NegatedTerm<T>{});
  if (kind == kMatern) return visit(RoughMaternTerm<T>{});
  const auto& series = MaternSeries<T>::of(kind - kMatern);
  if (kind == kMatern + 1) return visit(MaternTerm<T, 1>{{}, series});
  if (kind == kMatern + 2) return visit(MaternTerm<T, 2>{{}, series});
  visit(MaternTerm<T, 0>{{}, series});
}

// exp(parts.exponent), for the parts at u = s * rate.
template <class F, class V, class T>
PK_INLINE V decay_of(const Parts<V>& parts, V s, T rate) {
  if constexpr (std::is_same_v<F, ExponentialTerm<T>>) return power_of_two(s * (rate * -kLog2E<T>));
  return power_of_two(parts.exponent * kLog2E<T>);
}

template <class F, class V, class T>
PK_INLINE V value_of(const F& term, V s, T rate) {
  const Parts<V> parts = term.parts(s * rate);
  if constexpr (!F::has_exponent) return parts.factor;
  if constexpr (!F::has_factor) return decay_of<F>(parts, s, rate);
  // Rounding must not lift a decaying kernel above k(0).
  return lesser(splat(T(1)), parts.factor * decay_of<F>(parts, s, rate));
}

template <class F, class V, class T>
PK_INLINE V centred_value_of(const F& term, V s, T rate) {
  if constexpr (requires { term.minus_one(s); }) return term.minus_one(s * rate);
  if constexpr (F::has_exponent) return Exponential<V>(term.parts(s * rate).exponent).minus_one();
  return value_of(term, s, rate);
}

template <class F, class V>
PK_INLINE Parts<V> log_parts(const F& term, V u) {
  if constexpr (requires { term.far_parts(u); }) return term.far_parts(u);
  return term.parts(u);
}

template <class F, class V>
PK_INLINE V log_of(const Parts<V>& parts) {
  return F::has_factor ? parts.exponent + logarithm(parts.factor) : parts.exponent;
}

template <class V>
PK_INLINE V log_add(V a, V b) {
  const V high = greater(a, b);
  // The comparison keeps two infinities from making NaN.
  return high + logarithm_1p(exponential(keep(a != b, -magnitude(a - b))));
}

// Sums products over a plane: a short chain in T, then compensated.
template <class T>
struct PlaneSum {
  Vec<T> chain{}, total{}, carry{};
  PK_INLINE void add(Vec<T> a, Vec<T> b) { chain = mul_add(a, b, chain); }
  PK_INLINE void end_chain() {
    add_compensated(total, carry, chain);
    chain = Vec<T>{};
  }
  double sum() const { return sum_lanes(total); }
};

template <Form form, bool ToParams, class F, class T>
__attribute__((noinline)) void chain_term(const F term, const typename Profile<T>::Setting setting, bool first,
                                          bool alone, int size, const T* measured, const T* kernel, const T* pull,
                                          T* chained, double* sums) {
  using V = Vec<T>;
  constexpr int kChainLength = 16 * kLanes<T>;
  // In Form::kLog the scale is inside each term's share of the kernel, unless it is 0.
  const T log_scale = form == Form::kLog && setting.scale != 0 ? T(std::log(setting.scale)) : 0;
  const double inside = form == Form::kLog && setting.scale != 0 ? setting.scale : 1, outside = setting.scale / inside;
  const T gain = T(outside * setting.rate);
  PlaneSum<T> by_scale, by_rate, by_shape;
  for (int begin = 0; begin < size; begin += kChainLength) {
    for (int i = begin, end = std::min(begin + kChainLength, size); i < end; i += kLanes<T>) {
      const V s = load(measured + i), u = s * setting.rate, weight = load(pull + i);
      const Parts<V> parts = form == Form::kLog ? log_parts(term, u) : term.parts(u);
      V base = weight;
      if constexpr (form == Form::kLog) {
        if (!alone) {
          const V share = (log_of<F>(parts) + log_scale) - load(kernel + i);
          base *= exponential(lesser(splat(Elementary<T>::exp_highest), share));
        }
        base = keep(weight != T(0), base / parts.factor);
      } else if constexpr (F::has_exponent) {
        base *= decay_of<F>(parts, s, setting.rate);
      }
      const V slope = base * parts.slope;
      store(chained + i, first ? slope * gain : mul_add(slope, splat(gain), load(chained + i)));
      if constexpr (ToParams) {
        if constexpr (form == Form::kCentred) by_scale.add(weight, centred_value_of(term, s, setting.rate));
        if constexpr (form != Form::kCentred) by_scale.add(base, parts.factor);
        // A distance that overflowed has slope 0, and must add 0.
        by_rate.add(slope, lesser(splat(std::numeric_limits<T>::max()), s));
        by_shape.add(base, parts.shape_slope);
      }
    }
    if constexpr (ToParams) by_scale.end_chain(), by_rate.end_chain(), by_shape.end_chain();
  }
  if constexpr (ToParams)
    sums[0] = by_scale.sum() / inside, sums[1] = by_rate.sum() * outside, sums[2] = by_shape.sum() * outside;
}

}  // namespace

template <class T>
Profile<T>::Profile(const std::vector<int>& kinds, Form form) : form_(form) {
  for (const int kind : kinds) {
    require(kind <= kMatern + kHighestMaternOrder, "unknown kernel term");
    terms_.push_back({kind, 0, 0, 0});
    decays_ &= kind >= 0 && kind != kNegated;
  }
}

template <class T>
void Profile<T>::load(const Matrix& params) {
  for (size_t t = 0; t < terms_.size(); ++t) {
    double row[3];
    read_converted(params.at(t, 0), params.dtype, params.column_stride, 3, row);
    terms_[t] = {terms_[t].kind, row[0], T(row[1]), T(row[2])};
  }
}

template <class T>
void Profile<T>::apply(int size, const T* measured, T* kernel) const {
  using V = Vec<T>;
  for (const Setting& setting : terms_) {
    with_term(setting.kind, setting.shape, [&]<class F>(const F term) {
      const auto accumulate = [&](auto next, auto add) {
        if (&setting == terms_.data()) return map_planes(size, kernel, next, measured);
        map_planes(
            size, kernel, [=](V s, V sum) __attribute__((always_inline)) { return add(sum, next(s)); }, measured,
            kernel);
      };
      const T scale = T(setting.scale), rate = setting.rate;
      const auto plus = [](V a, V b) { return a + b; };
      if (form_ == Form::kValue && scale == 1) {
        accumulate([=](V s) __attribute__((always_inline)) { return value_of(term, s, rate); }, plus);
      } else if (form_ == Form::kValue) {
        accumulate([=](V s) __attribute__((always_inline)) { return scale * value_of(term, s, rate); }, plus);
      } else if (form_ == Form::kCentred) {
        accumulate([=](V s) __attribute__((always_inline)) { return scale * centred_value_of(term, s, rate); }, plus);
      } else if constexpr (F::has_exponent) {
        const T log_scale = T(std::log(setting.scale));
        accumulate([=](V s) { return log_of<F>(log_parts(term, s * rate)) + log_scale; }, log_add<V>);
      } else {
        require(false, "only decaying kernels have a logarithm");
      }
    });
  }
}

template <class T>
void Profile<T>::chain(int size, const T* measured, const T* kernel, const T* pull, T* chained,
                       double* params_gradient) const {
  for (size_t t = 0; t < terms_.size(); ++t) {
    with_term(terms_[t].kind, terms_[t].shape, [&]<class F>(const F term) {
      double unused[3];
      const auto run = form_ == Form::kLog       ? chain_term<Form::kLog, true, F, T>
                       : !params_gradient        ? chain_term<Form::kValue, false, F, T>
                       : form_ == Form::kCentred ? chain_term<Form::kCentred, true, F, T>
                                                 : chain_term<Form::kValue, true, F, T>;
      run(term, terms_[t], t == 0, terms_.size() == 1, size, measured, kernel, pull, chained,
          params_gradient ? params_gradient + 3 * t : unused);
    });
  }
}

template class Profile<float>;
template class Profile<double>;

}  // namespace pairkit
