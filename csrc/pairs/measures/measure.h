// A measure is the first stage of the pipeline: one or more passes of a core, and the formula that finishes
// them. It carries its settings and its scratch, and each shard has a copy.
#pragma once

#include <memory>
#include <span>

#include "base/fields.h"
#include "pairs/contract.h"
#include "pairs/table.h"
#include "pairs/traits.h"

namespace pairkit {

template <class T>
class Products;
template <class T>
class Measure;
template <class T>
using MeasurePointer = std::unique_ptr<Measure<T>>;

template <class T>
class Measure {
 public:
  // A subclass may declare these anew: whether its largest values are the nearest; whether it takes Layout::kPaired
  // only, though a search may tile its keys; whether it takes weights; and whether only a profile can read it.
  static constexpr bool kIsSimilarity = false, kNeedsPickedPairs = false, kTakesWeights = true, kNeedsProfile = false;

  virtual ~Measure() = default;

  // Takes over a new measure, which can then be copied without its type.
  template <class M>
  static MeasurePointer<T> boxed(M* measure) {
    MeasurePointer<T> box(measure);
    box->copy_ = [](const Measure& original) { return boxed(new M(static_cast<const M&>(original))); };
    return box;
  }
  // Only of a measure that has seen no tile.
  MeasurePointer<T> copy() const { return copy_(*this); }

  virtual MeasureTraits traits() const { return {}; }

  // If it fills several planes: how many of the profile's terms read each.
  virtual std::span<const int> term_counts() const { return {}; }
  virtual bool fits(int64_t /*d*/, int64_t /*terms*/) const { return true; }

  // A search compares keys, which put pairs in the same order but for ties. This is a cheaper measure that gives them,
  // unless they are the values.
  virtual MeasurePointer<T> key_measure(bool /*weighted*/) const { return nullptr; }
  virtual T key_of(T value) const { return value; }
  // Turns whole vectors of keys that have the bits of Layout::kPaired into its values, or into NaN where it would take
  // another way. Returns false, and leaves them, if this measure cannot.
  virtual bool finish_keys(T* /*keys*/, int64_t /*count*/) const { return false; }

  // Fills the plane `value`, or as many after each other as its traits say.
  virtual void evaluate(Tile<T>& tile, T* value) = 0;

  // Writes the values straight to the result, if this measure has such a shortcut for the tile.
  virtual bool evaluate_into(Tile<T>&, const Lines<T>&) { return false; }

  // Sums the gradients, given each pair's derivative of the loss in its value. It may overwrite `pull`.
  virtual void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) = 0;

  // Hands the tile's gradients to matrix products instead, if this measure can and the tile suits them.
  virtual bool differentiate_into(Tile<T>&, const T* /*value*/, const T* /*pull*/, Products<T>&) { return false; }

  // What differentiate() needs to have happened.
  enum class Needs {
    kNothing,     // `value` is null unless it comes cheaply
    kValue,       // `value` may come from the stored result
    kEvaluation,  // it reads what evaluate() left in the scratch
  };
  virtual Needs needs() const { return Needs::kEvaluation; }

 protected:
  Reducer<T> reducer_;

 private:
  MeasurePointer<T> (*copy_)(const Measure&) = nullptr;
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

 public:
  MeasureTraits traits() const override { return {.stacks = true}; }

  void evaluate(Tile<T>& tile, T* value) override { this->reducer_.reduce(C{}, tile, value); }
  void differentiate(Tile<T>& tile, const T*, T* pull, const Partials<T>& to) override {
    if constexpr (requires(Vec<T> v) { C{}.slope(v, v, v); }) {
      contract(C{}, tile, pull, to);
    } else {
      contract(Level{}, tile, pull, to);
    }
  }
  Needs needs() const override { return Needs::kNothing; }

 private:
  struct Level : C {
    Vec<T> slope(Vec<T>, Vec<T>, Vec<T>) const { return Vec<T>{}; }
  };
};

template <class T>
using MeasureReader = MeasurePointer<T> (*)(const Fields&);

struct MeasureKind {
  static constexpr const char* kFamily = "measure";

  std::string_view name;
  bool is_similarity, needs_picked_pairs, takes_weights, needs_profile;
  PerType<MeasureReader> read;
};

template <class T, class Make>
MeasurePointer<T> read_measure(const Fields& fields) {
  return Measure<T>::boxed(new auto(Make{}(fields, T{})));
}

template <class Make>
bool list_measure(std::string_view name, Make) {
  using M = std::invoke_result_t<Make, const Fields&, float>;
  return Table<MeasureKind>::add({name,
                                  M::kIsSimilarity,
                                  M::kNeedsPickedPairs,
                                  M::kTakesWeights,
                                  M::kNeedsProfile,
                                  {read_measure<float, Make>, read_measure<double, Make>}});
}

// Lists the measure that an expression makes. That may use T, and `fields`, which are those of Python's record.
#define PK_MEASURE(name, ...)        \
  extern const bool measure_##name = \
      list_measure(#name, []<class T>([[maybe_unused]] const Fields& fields, T) { return __VA_ARGS__; })

}  // namespace pairkit
