// Makes a term of a function of u = rate * (the measure's value). A function writes itself as factor * exp(exponent),
// from which its value, logarithm and derivatives all follow.
#pragma once

#include "base/elementary.h"
#include "pairs/terms/term.h"
#include "pairs/tile.h"

namespace pairkit {

// Each of these is to be multiplied by exp(exponent).
template <class V>
struct Parts {
  V exponent, factor;
  V slope;        // derivative in u
  V shape_slope;  // derivative in the term's shape parameter
};

// A subclass gives `Parts<V> parts(V u)`. It may add `minus_one(u)`, `far_parts(u)` and `decay(s, rate)`, where it has
// a better way to f(u) - 1, to the parts of a logarithm, or to exp(exponent).
template <class T>
struct Function {
  // One with an exponent must decay from f(0) = 1.
  static constexpr bool has_exponent = true, has_factor = false;
  T shape = 0;
};

// exp(parts.exponent), for the parts at u = s * rate.
template <class F, class V, class T>
PK_INLINE V decay_of(const F& term, const Parts<V>& parts, V s, T rate) {
  if constexpr (requires { term.decay(s, rate); }) return term.decay(s, rate);
  return power_of_two(parts.exponent * kLog2E<T>);
}

template <class F, class V, class T>
PK_INLINE V value_of(const F& term, V s, T rate) {
  const Parts<V> parts = term.parts(s * rate);
  if constexpr (!F::has_exponent) return parts.factor;
  if constexpr (!F::has_factor) return decay_of(term, parts, s, rate);
  // Rounding must not lift a decaying kernel above k(0).
  return lesser(splat(T(1)), parts.factor * decay_of(term, parts, s, rate));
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
__attribute__((noinline)) void chain_term(const F term, const TermSetting<T> setting, int size, const T* measured,
                                          const T* kernel, const T* pull, T* chained, double* sums) {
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
        if (!setting.alone) {
          const V share = (log_of<F>(parts) + log_scale) - load(kernel + i);
          base *= exponential(lesser(splat(Elementary<T>::exp_highest), share));
        }
        base = keep(weight != T(0), base / parts.factor);
      } else if constexpr (F::has_exponent) {
        base *= decay_of(term, parts, s, setting.rate);
      }
      const V slope = base * parts.slope;
      store(chained + i, setting.first ? slope * gain : mul_add(slope, splat(gain), load(chained + i)));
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

template <class T, class F>
class TermOf final : public Term<T> {
  using V = Vec<T>;

 public:
  explicit TermOf(const F& function) : function_(function) {}

  bool decays() const override { return F::has_exponent; }

  void apply(const TermSetting<T>& setting, Form form, int size, const T* measured, T* kernel) const override {
    const F term = shaped(setting);
    const auto accumulate = [&](auto next, auto add) {
      if (setting.first) return map_planes(size, kernel, next, measured);
      map_planes(
          size, kernel, [=](V s, V sum) __attribute__((always_inline)) { return add(sum, next(s)); }, measured, kernel);
    };
    const T scale = T(setting.scale), rate = setting.rate;
    const auto plus = [](V a, V b) { return a + b; };
    if (form == Form::kValue && scale == 1) {
      accumulate([=](V s) __attribute__((always_inline)) { return value_of(term, s, rate); }, plus);
    } else if (form == Form::kValue) {
      accumulate([=](V s) __attribute__((always_inline)) { return scale * value_of(term, s, rate); }, plus);
    } else if (form == Form::kCentred) {
      accumulate([=](V s) __attribute__((always_inline)) { return scale * centred_value_of(term, s, rate); }, plus);
    } else if constexpr (F::has_exponent) {
      const T log_scale = T(std::log(setting.scale));
      accumulate([=](V s) { return log_of<F>(log_parts(term, s * rate)) + log_scale; }, log_add<V>);
    }
  }

  void chain(const TermSetting<T>& setting, Form form, int size, const T* measured, const T* kernel, const T* pull,
             T* chained, double* params_gradient) const override {
    auto run = !params_gradient         ? chain_term<Form::kValue, false, F, T>
               : form == Form::kCentred ? chain_term<Form::kCentred, true, F, T>
                                        : chain_term<Form::kValue, true, F, T>;
    if constexpr (F::has_exponent) {
      if (form == Form::kLog) run = chain_term<Form::kLog, true, F, T>;
    }
    double unused[3];
    run(shaped(setting), setting, size, measured, kernel, pull, chained, params_gradient ? params_gradient : unused);
  }

 private:
  F shaped(const TermSetting<T>& setting) const {
    F function = function_;
    function.shape = setting.shape;
    return function;
  }

  F function_;
};

template <class F, class T = decltype(F::shape)>
TermPointer<T> term_of(const F& function) {
  return std::make_unique<TermOf<T, F>>(function);
}

template <class T, class Make>
TermPointer<T> read_term(const Fields& fields) {
  return Make{}(fields, T{});
}

template <class Make>
bool list_term(std::string_view name, Make) {
  return Table<TermKind>::add({name, {read_term<float, Make>, read_term<double, Make>}});
}

// Lists the term that an expression makes. That may use T, and `fields`, which are those of Python's record.
#define PK_TERM(name, ...)        \
  extern const bool term_##name = \
      list_term(#name, []<class T>([[maybe_unused]] const Fields& fields, T) { return __VA_ARGS__; })

}  // namespace pairkit
