// The decaying terms that have a closed form.
#include "pairs/terms/function.h"

namespace pairkit {
namespace {

// exp(-u)
template <class T>
struct ExponentialTerm : Function<T> {
  using V = Vec<T>;
  PK_INLINE Parts<V> parts(V u) const { return {-u, splat(T(1)), splat(T(-1)), V{}}; }
  PK_INLINE V decay(V s, T rate) const { return power_of_two(s * (rate * -kLog2E<T>)); }
};

// 1
template <class T>
struct ConstantTerm : Function<T> {
  using V = Vec<T>;
  PK_INLINE Parts<V> parts(V) const { return {V{}, splat(T(1)), V{}, V{}}; }
  PK_INLINE V decay(V, T) const { return splat(T(1)); }
  PK_INLINE V minus_one(V) const { return V{}; }
};

// (1 + u / alpha)^-alpha, where alpha is the shape
template <class T>
struct RationalQuadraticTerm : Function<T> {
  using V = Vec<T>;
  PK_INLINE Parts<V> parts(V u) const {
    const T alpha = this->shape;
    const V t = lesser(splat(std::numeric_limits<T>::max()), u / alpha), log = logarithm_1p(t), inverse = 1 / (1 + t);
    // t / (1 + t) - log(1 + t) cancels for small t. With z = t / (2 + t), the logarithm is 2 atanh(z).
    const V z = t / (2 + t), zz = z * z;
    constexpr std::array<T, 8> atanh_tail{T(1) / 3,  T(1) / 5,  T(1) / 7,  T(1) / 9,
                                          T(1) / 11, T(1) / 13, T(1) / 15, T(1) / 17};
    const V near = -2 * zz * (1 / (1 + z) + z * polynomial(zz, atanh_tail));
    return {u < kInfinity<T> ? -alpha * log : -u, splat(T(1)), -inverse, t < T(0.25) ? near : t * inverse - log};
  }
};

}  // namespace

PK_TERM(exponential, term_of(ExponentialTerm<T>{}));
PK_TERM(constant, term_of(ConstantTerm<T>{}));
PK_TERM(rational_quadratic, term_of(RationalQuadraticTerm<T>{}));

}  // namespace pairkit
