// A profile is the middle stage of the pipeline: it turns a measure's values into a kernel's, as a sum of
// scaled terms that all read the one plane. Each shard has its own.
#pragma once

#include <vector>

#include "pairs/contract.h"
#include "pairs/terms/term.h"
#include "pairs/totals.h"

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

  // One row per term: scale, rate and shape.
  void load(const Matrix& params) {
    for (size_t t = 0; t < terms_.size(); ++t) {
      double row[3];
      read_converted(params.at(t, 0), params.dtype, params.column_stride, 3, row);
      settings_[t] = {row[0], T(row[1]), T(row[2]), t == 0, terms_.size() == 1};
    }
  }

  // The plane of the kernel's values, or of the measure's if there is no kernel.
  T* values(const Tile<T>& tile, T* measured) {
    if (terms_.empty()) return measured;
    apply(tile.size(), measured, tile.plane(kernel_));
    return kernel_.data();
  }

  // The same, but it may overwrite the measure's, which keeps a tile within L1.
  T* replace(const Tile<T>& tile, T* measured) {
    if (terms_.size() != 1) return values(tile, measured);
    apply(tile.size(), measured, measured);
    return measured;
  }

  // The same, straight to the result.
  void write(const Tile<T>& tile, const T* measured, const Lines<T>& to) const {
    const int whole = to.columns / kLanes<T> * kLanes<T>;
    for (int r = 0; r < tile.rows; ++r, measured += tile.ld) {
      T *line = to.first + r * to.stride, tail[kLanes<T>];
      apply(whole, measured, line);
      if (whole < to.columns)
        apply(kLanes<T>, measured + whole, tail), copy_run(tail, to.columns - whole, line + whole);
    }
  }

  // Turns `pull`, the derivative of the loss in the kernel, into that in the measure, and adds to the gradient of the
  // parameters. `kernel` is read only in Form::kLog.
  T* pull_back(Tile<T>& tile, T* measured, const T* kernel, T* pull, Totals<double>& params_gradient, Place at) {
    if (terms_.empty()) return pull;
    // A pair whose pull is 0 must add 0, so it is moved to where every term is finite.
    if (!decays_ || tile.layout != Layout::kAcross || tile.has_wild_points()) {
      map_planes(
          tile.size(), measured, [](Vec<T> weight, Vec<T> s) { return if_pulled<true>(weight, s); }, pull, measured);
    }
    const int64_t count = 3 * terms_.size();
    double* sums = params_gradient ? params_sums_.reserve(count) : nullptr;
    for (size_t t = 0; t < terms_.size(); ++t) {
      terms_[t]->chain(settings_[t], form_, tile.size(), measured, kernel, pull, tile.plane(chained_),
                       sums ? sums + 3 * t : nullptr);
    }
    if (sums) params_gradient.add(at, 0, sums, count);
    return chained_.data();
  }

 private:
  void apply(int size, const T* measured, T* kernel) const {
    for (size_t t = 0; t < terms_.size(); ++t) terms_[t]->apply(settings_[t], form_, size, measured, kernel);
  }

  const std::vector<TermPointer<T>>& terms_;
  std::vector<TermSetting<T>> settings_;
  Form form_;
  bool decays_ = true;  // its derivatives are finite at every value of the measure but NaN
  Buffer<T> kernel_, chained_;
  Buffer<double> params_sums_;
};

}  // namespace pairkit
