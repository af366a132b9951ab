// A profile is the middle stage of the pipeline: it turns a measure's values into a kernel's, as a sum of
// scaled terms that all read the one plane. Each shard has its own.
#pragma once

#include <vector>

#include "pairs/matrix.h"
#include "pairs/terms/term.h"

namespace pairkit {

template <class T>
class Profile {
 public:
  Profile(const std::vector<TermPointer<T>>& terms, Form form) : terms_(terms), settings_(terms.size()), form_(form) {
    for (const auto& term : terms) decays_ &= term->decays();
    require(decays_ || form != Form::kLog, "only decaying kernels have a logarithm");
  }

  // False for a plain distance.
  explicit operator bool() const { return !terms_.empty(); }

  // Whether its derivatives are finite at every value of the measure but NaN.
  bool decays() const { return decays_; }

  // One row per term: scale, rate and shape.
  void load(const Matrix& params) {
    for (size_t t = 0; t < terms_.size(); ++t) {
      double row[3];
      read_converted(params.at(t, 0), params.dtype, params.column_stride, 3, row);
      settings_[t] = {row[0], T(row[1]), T(row[2]), t == 0, terms_.size() == 1};
    }
  }

  // The planes must differ.
  void apply(int size, const T* measured, T* kernel) const {
    for (size_t t = 0; t < terms_.size(); ++t) terms_[t]->apply(settings_[t], form_, size, measured, kernel);
  }

  // Turns `pull`, the derivative of the loss in the kernel, into `chained`, that in the measure. `kernel` is
  // read only in Form::kLog. Unless `params_gradient` is null, it receives this plane's sums, three per term.
  void chain(int size, const T* measured, const T* kernel, const T* pull, T* chained, double* params_gradient) const {
    for (size_t t = 0; t < terms_.size(); ++t) {
      double* sums = params_gradient ? params_gradient + 3 * t : nullptr;
      terms_[t]->chain(settings_[t], form_, size, measured, kernel, pull, chained, sums);
    }
  }

 private:
  const std::vector<TermPointer<T>>& terms_;
  std::vector<TermSetting<T>> settings_;
  Form form_;
  bool decays_ = true;
};

}  // namespace pairkit
