// The terms that do not decay.
#include "pairs/terms/function.h"

namespace pairkit {
namespace {

// -u
template <class T>
struct NegatedTerm : Function<T> {
  using V = Vec<T>;
  static constexpr bool has_exponent = false, has_factor = true;
  PK_INLINE Parts<V> parts(V u) const { return {V{}, -u, splat(T(-1)), V{}}; }
};

// (u + shape)^degree
template <class T>
struct PowerTerm : Function<T> {
  using V = Vec<T>;
  static constexpr bool has_exponent = false, has_factor = true;
  int64_t degree;

  explicit PowerTerm(int64_t degree) : degree(degree) { require(degree >= 1, "a degree must be at least 1"); }

  PK_INLINE Parts<V> parts(V u) const {
    const T offset = this->shape;
    V lower = splat(T(1)), square = u + offset;
    for (int64_t bits = degree - 1; bits > 0; bits /= 2, square *= square) {
      if (bits % 2) lower *= square;
    }
    return {V{}, lower * (u + offset), lower * T(degree), lower * T(degree)};
  }
};

}  // namespace

PK_TERM(negated, term_of(NegatedTerm<T>{}));
PK_TERM(power, term_of(PowerTerm<T>(fields.integer("degree"))));

}  // namespace pairkit
