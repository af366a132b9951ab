// A profile is the middle stage of the pipeline: it turns a measure's values into a kernel's, as a sum of
// scaled terms that all read the one plane. Each thread has its own.
#pragma once

#include <vector>

#include "pairs/call.h"

namespace pairkit {

enum class Form {
  kValue,    // k
  kCentred,  // k - k(0) for a decaying term, without cancellation; k for the others
  kLog,      // log k, for decaying terms only
};

template <class T>
class Profile {
 public:
  Profile(const std::vector<int>& kinds, Form form);

  // False for a plain distance.
  explicit operator bool() const { return !terms_.empty(); }

  // Whether its derivatives are finite at every value of the measure but NaN.
  bool decays() const { return decays_; }

  // One row per term: scale, rate and shape.
  void load(const Matrix& params);

  // The planes must differ.
  void apply(int size, const T* measured, T* kernel) const;

  // Turns `pull`, the derivative of the loss in the kernel, into `chained`, that in the measure. `kernel` is
  // read only in Form::kLog. Unless `params_gradient` is null, it receives this plane's sums, three per term.
  void chain(int size, const T* measured, const T* kernel, const T* pull, T* chained, double* params_gradient) const;

  struct Setting {
    int kind;
    double scale;  // its logarithm may be in T's range when it is not
    T rate, shape;
  };

 private:
  std::vector<Setting> terms_;
  Form form_;
  bool decays_ = true;
};

}  // namespace pairkit
