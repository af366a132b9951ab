// The p-norms other than p = 2.
#include "pairs/measures/scaled_norm.h"

namespace pairkit {
namespace {

template <class T>
class Chebyshev : public Measure<T> {
  using V = Vec<T>;
  using Needs = typename Measure<T>::Needs;

  void evaluate(Tile<T>& tile, T* value) override { this->reducer_.reduce(Largest{}, tile, value); }

  // Ties share the gradient equally.
  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    T* ties = tile.plane(ties_);
    this->reducer_.reduce(Ties{}, tile, ties, value);
    const auto share = [](V weight, V count, V largest) { return keep(largest != T(0), weight / count); };
    map_planes(tile.size(), pull, share, pull, ties, value);
    tile.trim(pull, 1);
    contract(Ties{}, tile, pull, to, value);
  }
  Needs needs() const override { return Needs::kValue; }

  Buffer<T> ties_;
};

}  // namespace

template <class T>
MeasurePointer<T> make_minkowski(std::string_view name, const MeasureOptions& options) {
  if (name == "cityblock") return std::make_unique<Plain<T, Absolute>>();
  if (name == "differing") return std::make_unique<Plain<T, Differs>>();
  if (name == "chebyshev") return std::make_unique<Chebyshev<T>>();
  if (name == "minkowski") return std::make_unique<ScaledNorm<T, ScaledPower<T>>>(ScaledPower<T>(options.p), options.p);
  return nullptr;
}
PK_INSTANTIATE_MEASURES(make_minkowski);

}  // namespace pairkit
