// A term of a kernel, as the profile sees it: scale * f(rate * the measure's value, shape), over a plane.
#pragma once

#include <memory>

#include "base/fields.h"
#include "pairs/table.h"
#include "pairs/traits.h"

namespace pairkit {

template <class T>
struct TermSetting {
  double scale;  // its logarithm may be in T's range when it is not
  T rate, shape;
  bool first;  // it overwrites its output, to which the later terms add
  bool alone;
};

// It keeps no state, so the shards share it.
template <class T>
class Term {
 public:
  virtual ~Term() = default;

  // Whether it has a logarithm, and derivatives that are finite at every value of the measure but NaN.
  virtual bool decays() const = 0;

  // Its share of TermSum::apply() and of TermSum::chain(). Unless `params_gradient` is null, it receives three
  // sums.
  virtual void apply(const TermSetting<T>& setting, Form form, int size, const T* measured, T* kernel) const = 0;
  virtual void chain(const TermSetting<T>& setting, Form form, int size, const T* measured, const T* kernel,
                     const T* pull, T* chained, double* params_gradient) const = 0;
};

template <class T>
using TermPointer = std::unique_ptr<const Term<T>>;
template <class T>
using TermReader = TermPointer<T> (*)(const Fields&);

struct TermKind {
  static constexpr const char* kFamily = "term";

  std::string_view name;
  PerType<TermReader> read;
};

}  // namespace pairkit
