// The profile that is a product of sums of terms, each of which reads a plane of its own.
#include <functional>

#include "pairs/operation.h"
#include "pairs/terms/function.h"
#include "pairs/terms/term_sum.h"

namespace pairkit {
namespace {

template <class T>
class FactorProduct final : public Profile<T> {
  using V = Vec<T>;

 public:
  FactorProduct(typename TermSum<T>::Terms terms, std::span<const int> counts, Form form)
      : form_(form), term_count_(terms.size()) {
    for (const int count : counts) factors_.emplace_back(terms.first(count), form), terms = terms.subspan(count);
  }

  void load(const Matrix& params) override {
    int64_t first = 0;
    centres_.clear();
    for (TermSum<T>& factor : factors_) {
      factor.load(params.from(first, 0));
      first += factor.terms().size();
      centres_.push_back(T(factor.centre()));
    }
  }

  T* values(const Tile<T>& tile, T* measured) override {
    // With nothing to subtract, a centred factor would only lose its tail.
    const bool is_plain = form_ == Form::kCentred && std::ranges::count(centres_, T(0));
    const Form form = is_plain ? Form::kValue : form_;
    const int size = tile.size();
    T *kernel = tile.plane(kernel_), *planes = evaluate(form, size, measured, planes_), centre = centres_[0];
    const T* so_far = planes;
    for (int f = 1; f < count(); so_far = kernel, centre *= centres_[f++]) {
      const T* next = planes + f * size;
      if (form == Form::kValue) map_planes(size, kernel, std::multiplies<V>{}, so_far, next);
      if (form == Form::kLog) map_planes(size, kernel, std::plus<V>{}, so_far, next);
      if (form == Form::kCentred) map_planes(size, kernel, Centred{centre, centres_[f]}, so_far, next);
    }
    return kernel;
  }

  T* replace(const Tile<T>& tile, T* measured) override { return values(tile, measured); }

  void write(const Tile<T>& tile, T* measured, const Lines<T>& to) override {
    const T* kernel = values(tile, measured);
    for (int r = 0; r < tile.rows; ++r) std::copy_n(kernel + r * tile.ld, to.columns, to.first + r * to.stride);
  }

  T* pull_back(Tile<T>& tile, T* measured, const T*, T* pull, Totals<double>& params_gradient, Place at) override {
    const int size = tile.size();
    T *chained = chained_.reserve(count() * size), *others = others_.reserve(count() * size);
    double* const all_sums = params_gradient ? params_sums_.reserve(3 * term_count_) : nullptr;
    const bool has_offsets = form_ == Form::kCentred && all_sums;
    if (has_offsets) find_offsets(size, measured, pull, others);
    if (form_ != Form::kLog) {
      const auto times = [](T, T) { return std::multiplies<V>{}; };
      products_of_others(size, evaluate(Form::kValue, size, measured, planes_), T(1), times, others);
    }
    double* sums = all_sums;
    for (int f = 0; f < count(); ++f) {
      T* own = form_ == Form::kLog ? pull : others + f * size;
      if (own != pull) map_planes(size, own, pulled, pull, own);
      factors_[f].chain(tile, measured + f * size, planes_.data() + f * size, own, chained + f * size, sums);
      if (!sums) continue;
      for (const auto& term : factors_[f].terms())
        sums[0] += has_offsets && term->decays() ? offsets_[f] : 0, sums += 3;
    }
    if (all_sums) params_gradient.add(at, 0, all_sums, 3 * term_count_);
    return chained;
  }

 private:
  // Of two centred factors. Where both decay, its two terms have the same sign.
  struct Centred {
    T first_centre, second_centre;
    V operator()(V first, V second) const { return mul_add(first, second + second_centre, first_centre * second); }
  };

  static constexpr auto pulled = [](V weight, V factor) { return if_pulled<true>(weight, weight * factor); };

  int count() const { return int(factors_.size()); }

  T* evaluate(Form form, int size, const T* measured, Buffer<T>& to) const {
    T* planes = to.reserve(count() * size);
    for (int f = 0; f < count(); ++f) factors_[f].apply(form, size, measured + f * size, planes + f * size);
    return planes;
  }

  // For each factor, the product of those before it and those after it: a quotient would fail where one is 0.
  // `times` takes the centres of two planes, and gives the function that multiplies them.
  template <class Times>
  void products_of_others(int size, const T* planes, T unit, Times times, T* to) {
    const auto plane = [&](int f) { return planes + f * size; };
    std::vector<T>& before = centres_before_;
    before.assign(1, T(1));
    std::fill_n(to, size, unit);
    for (int f = 1; f < count(); ++f) {
      map_planes(size, to + f * size, times(before[f - 1], centres_[f - 1]), to + (f - 1) * size, plane(f - 1));
      before.push_back(before[f - 1] * centres_[f - 1]);
    }
    const T* after = plane(count() - 1);
    T centre = centres_.back();
    for (int f = count() - 2; f >= 0; centre *= centres_[f--]) {
      map_planes(size, to + f * size, times(before[f], centre), to + f * size, after);
      if (f > 0) map_planes(size, after_.reserve(size), times(centres_[f], centre), plane(f), after);
      after = after_.data();
    }
  }

  // A decaying term's scale also moves the product's centre. So its gradient lacks the pull on the other factors'
  // centred product.
  void find_offsets(int size, const T* measured, const T* pull, T* others) {
    const auto times = [](T first, T second) { return Centred{first, second}; };
    products_of_others(size, evaluate(Form::kCentred, size, measured, planes_), T(0), times, others);
    offsets_.clear();
    for (int f = 0; f < count(); ++f, others += size) {
      PlaneSum<T> sum;
      for (int i = 0; i < size; i += kLanes<T>) {
        sum.add(load_vector(pull + i), if_pulled<true>(load_vector(pull + i), load_vector(others + i)));
        sum.end_chain();
      }
      offsets_.push_back(sum.sum());
    }
  }

  // The member of that name hides the free function.
  static V load_vector(const T* from) { return pairkit::load(from); }

  Form form_;
  int64_t term_count_;
  std::vector<TermSum<T>> factors_;
  std::vector<T> centres_, centres_before_;
  std::vector<double> offsets_;
  Buffer<T> kernel_, planes_, others_, after_, chained_;
  Buffer<double> params_sums_;
};

}  // namespace

template <class T>
std::unique_ptr<Profile<T>> profile_of(const Operation<T>& operation) {
  const std::span<const int> counts = operation.measure->term_counts();
  const Form form = operation.reduction_traits.form;
  if (counts.empty()) return std::make_unique<TermSum<T>>(operation.terms, form);
  return std::make_unique<FactorProduct<T>>(operation.terms, counts, form);
}

template std::unique_ptr<Profile<float>> profile_of(const Operation<float>&);
template std::unique_ptr<Profile<double>> profile_of(const Operation<double>&);

}  // namespace pairkit
