// The profile that is a sum of scaled terms, which all read one plane. With no terms, it passes that plane on.
#pragma once

#include <span>
#include <vector>

#include "pairs/contract.h"
#include "pairs/terms/profile.h"
#include "pairs/terms/term.h"

namespace pairkit {

template <class T>
class TermSum final : public Profile<T> {
 public:
  using Terms = std::span<const TermPointer<T>>;

  TermSum(Terms terms, Form form) : terms_(terms), settings_(terms.size()), form_(form) {
    for (const auto& term : terms) decays_ &= term->decays();
    require(decays_ || form != Form::kLog, "only decaying kernels have a logarithm");
  }

  Terms terms() const { return terms_; }

  void load(const Matrix& params) override {
    for (size_t t = 0; t < terms_.size(); ++t) {
      double row[3];
      read_converted(params.at(t, 0), params.dtype, params.column_stride, 3, row);
      settings_[t] = {row[0], T(row[1]), T(row[2]), t == 0, terms_.size() == 1};
    }
  }

  // What Form::kCentred takes from its values.
  double centre() const {
    double sum = 0;
    for (size_t t = 0; t < terms_.size(); ++t) sum += terms_[t]->decays() ? settings_[t].scale : 0;
    return sum;
  }

  T* values(const Tile<T>& tile, T* measured) override {
    if (terms_.empty()) return measured;
    apply(form_, tile.size(), measured, tile.plane(kernel_));
    return kernel_.data();
  }

  T* replace(const Tile<T>& tile, T* measured) override {
    if (terms_.size() != 1) return values(tile, measured);
    apply(form_, tile.size(), measured, measured);
    return measured;
  }

  void write(const Tile<T>& tile, T* measured, const Lines<T>& to) override {
    const int whole = to.columns / kLanes<T> * kLanes<T>;
    for (int r = 0; r < tile.rows; ++r, measured += tile.ld) {
      T *line = to.first + r * to.stride, tail[kLanes<T>];
      apply(form_, whole, measured, line);
      if (whole < to.columns)
        apply(form_, kLanes<T>, measured + whole, tail), copy_run(tail, to.columns - whole, line + whole);
    }
  }

  T* pull_back(Tile<T>& tile, T* measured, const T* kernel, T* pull, Totals<double>& params_gradient,
               Place at) override {
    if (terms_.empty()) return pull;
    const int64_t count = 3 * terms_.size();
    double* sums = params_gradient ? params_sums_.reserve(count) : nullptr;
    chain(tile, measured, kernel, pull, tile.plane(chained_), sums);
    if (sums) params_gradient.add(at, 0, sums, count);
    return chained_.data();
  }

  void apply(Form form, int size, const T* measured, T* kernel) const {
    for (size_t t = 0; t < terms_.size(); ++t) terms_[t]->apply(settings_[t], form, size, measured, kernel);
  }

  // Fills `chained` with the pull on the measure, and unless `sums` is null, three of those for each term.
  void chain(Tile<T>& tile, T* measured, const T* kernel, const T* pull, T* chained, double* sums) const {
    // A pair whose pull is 0 must add 0, so it is moved to where every term is finite.
    if (!decays_ || tile.layout != Layout::kAcross || tile.has_wild_points()) {
      map_planes(
          tile.size(), measured, [](Vec<T> weight, Vec<T> s) { return if_pulled<true>(weight, s); }, pull, measured);
    }
    for (size_t t = 0; t < terms_.size(); ++t)
      terms_[t]->chain(settings_[t], form_, tile.size(), measured, kernel, pull, chained,
                       sums ? sums + 3 * t : nullptr);
  }

 private:
  Terms terms_;
  std::vector<TermSetting<T>> settings_;
  Form form_;
  bool decays_ = true;  // its derivatives are finite at every value of the measure but NaN
  Buffer<T> kernel_, chained_;
  Buffer<double> params_sums_;
};

}  // namespace pairkit
