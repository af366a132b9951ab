// A measure is the first stage of the pipeline: one or more passes of a core, and the formula that finishes
// them. Each thread has its own, which keeps its scratch.
#pragma once

#include <memory>

#include "pairs/call.h"
#include "pairs/contract.h"

namespace pairkit {

template <class T>
class Measure {
 public:
  virtual ~Measure() = default;

  // Fills the plane `value`.
  virtual void evaluate(Tile<T>& tile, T* value) = 0;

  // Writes the values straight to the result, if this measure has such a shortcut for the tile.
  virtual bool evaluate_into(Tile<T>&, const Lines<T>&) { return false; }

  // Sums the gradients, given each pair's derivative of the loss in its value. It may overwrite `pull`.
  virtual void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) = 0;

  // What differentiate() needs to have happened.
  enum class Needs {
    kNothing,     // `value` is null unless it comes cheaply
    kValue,       // `value` may come from the stored result
    kEvaluation,  // it reads what evaluate() left in the scratch
  };
  virtual Needs needs() const { return Needs::kEvaluation; }

 protected:
  Reducer<T> reducer_;
};

// One step of the chain rule: pull = map(pull, from...). A pull of 0 stays 0, whatever the pair's values.
template <class T, class Map, class... From>
PK_INLINE void chain_pull(int size, T* pull, Map map, const From*... from) {
  const auto step = [&](Vec<T> weight, auto... values) { return if_pulled<true>(weight, map(weight, values...)); };
  map_planes(size, pull, step, pull, from...);
}

// A measure that is just its core's total.
template <class T, class C>
class Plain : public Measure<T> {
  using Needs = typename Measure<T>::Needs;
  void evaluate(Tile<T>& tile, T* value) override { this->reducer_.reduce(C{}, tile, value); }
  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    if constexpr (requires(Vec<T> v) { C{}.slope(v, v, v); }) {
      contract(C{}, tile, pull, to);
    } else {
      contract(Flat{}, tile, pull, to);
    }
  }
  Needs needs() const override { return Needs::kNothing; }

  struct Flat : C {
    Vec<T> slope(Vec<T>, Vec<T>, Vec<T>) const { return Vec<T>{}; }
  };
};

struct MeasureOptions {
  double p, option;
  bool expand;  // whether squared distances may use the guarded expansion
};

template <class T>
using MeasurePointer = std::unique_ptr<Measure<T>>;

// One function per file in measures/. Each returns null for a name that is not its own.
template <class T>
MeasurePointer<T> make_euclidean(std::string_view name, const MeasureOptions& options);
template <class T>
MeasurePointer<T> make_minkowski(std::string_view name, const MeasureOptions& options);
template <class T>
MeasurePointer<T> make_product(std::string_view name, const MeasureOptions& options);
template <class T>
MeasurePointer<T> make_relative(std::string_view name, const MeasureOptions& options);
template <class T>
MeasurePointer<T> make_boolean(std::string_view name, const MeasureOptions& options);
template <class T>
MeasurePointer<T> make_curved(std::string_view name, const MeasureOptions& options);

#define PK_INSTANTIATE_MEASURES(factory)                                           \
  template MeasurePointer<float> factory(std::string_view, const MeasureOptions&); \
  template MeasurePointer<double> factory(std::string_view, const MeasureOptions&)

template <class T>
MeasurePointer<T> make_measure(const Call& call, bool expand, std::string_view instead = {}) {
  const std::string_view name = instead.empty() ? call.measure : instead;
  for (const auto factory :
       {make_euclidean<T>, make_minkowski<T>, make_product<T>, make_relative<T>, make_boolean<T>, make_curved<T>}) {
    if (auto measure = factory(name, {call.p, call.option, expand})) return measure;
  }
  throw std::invalid_argument("unknown measure");
}

}  // namespace pairkit
