// The measures that take a difference relative to a total.
#include "pairs/measures/further_pass.h"
#include "pairs/measures/measure.h"

namespace pairkit {
namespace {

// The share of the features, by weight, that differ.
template <class T>
class Hamming : public Measure<T> {
  using V = Vec<T>;

  MeasureTraits traits() const override { return {.is_exact = true}; }

  void evaluate(Tile<T>& tile, T* value) override {
    differing_.evaluate(tile, value);
    map_planes(tile.size(), value, [whole = whole(tile)](V part) { return lesser(splat(T(1)), part / whole); }, value);
  }

  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    const T divisor = whole(tile);
    double through_whole = 0;
    for (int i = 0; i < tile.size(); i += kLanes<T>) {
      const V share = divisor == 0 ? V{} : load(pull + i) / divisor;
      store(pull + i, share);
      through_whole += sum_lanes(keep(share != T(0), share * load(value + i)));
    }
    differing_.differentiate(tile, nullptr, pull, to);
    for (int64_t k = 0; k < tile.d && to.weights; ++k) to.weights[k] -= T(through_whole);
  }

  T whole(const Tile<T>& tile) {
    if (!tile.weights) return T(tile.d);
    if (summed_panel_ != tile.panel) {
      summed_panel_ = tile.panel;
      V total{}, carry{};
      for (int64_t k = 0; k < tile.d; k += kLanes<T>) {
        add_compensated(total, carry, load_first(tile.weights + k, int(std::min<int64_t>(tile.d - k, kLanes<T>))));
      }
      weight_sum_ = sum_lanes(total);
    }
    return weight_sum_;
  }

  Plain<T, Differs> differing_;
  int64_t summed_panel_ = -1;
  T weight_sum_ = 0;
};

// |x + y|
struct AbsoluteSum : Core {
  static constexpr int rows = 2;
  static constexpr bool has_finite_slope = true;
  auto term(auto x, auto y, auto) const { return magnitude(x + y); }
  template <class V>
  V slope(V x, V y, V) const {
    return signed_like(splat(Lane<V>(1)), x + y);
  }
  auto slope_y(auto x, auto y, auto aux) const { return slope(x, y, aux); }
};

// sum |x - y| / sum |x + y|
template <class T>
class BrayCurtis : public Measure<T> {
  using V = Vec<T>;

  void evaluate(Tile<T>& tile, T* value) override {
    cityblock_.evaluate(tile, value);
    this->reducer_.reduce(AbsoluteSum{}, tile, tile.plane(bottom_));
    map_planes(tile.size(), value, [](V top, V bottom) { return top / bottom; }, value, bottom_.data());
  }

  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    T* bottom = bottom_.data();
    chain_pull(tile.size(), pull, [](V weight, V sum) { return keep(sum != T(0), weight / sum); }, bottom);
    map_planes(tile.size(), bottom, [](V share, V ratio) { return keep(share != T(0), -share * ratio); }, pull, value);
    cityblock_.differentiate(tile, nullptr, pull, to);
    further_.add(tile, to, [&](const Partials<T>& own) { contract(AbsoluteSum{}, tile, bottom, own); });
  }

  Plain<T, Absolute> cityblock_;
  Buffer<T> bottom_;
  FurtherPass<T> further_;
};

// |x - y| / (|x| + |y|), or 0 where both are 0
struct Canberra : Core {
  static constexpr int rows = 1;
  template <class V>
  PK_INLINE V term(V x, V y, V) const {
    const V size = magnitude(x) + magnitude(y);
    return keep(size != Lane<V>(0), magnitude(x - y) / size);
  }
  // Across zero the term is the constant 1, and at zero it has no derivative.
  template <class V>
  PK_INLINE V slope(V x, V y, V) const {
    const V size = magnitude(x) + magnitude(y), along_x = signed_like(y, x);
    return keep(~(along_x <= Lane<V>(0)), signed_like(2 * along_x / size / size, x - y));
  }
  auto slope_y(auto x, auto y, auto aux) const { return slope(y, x, aux); }
};

}  // namespace

PK_MEASURE(hamming, Hamming<T>());
PK_MEASURE(braycurtis, BrayCurtis<T>());
PK_MEASURE(canberra, Plain<T, Canberra>());

}  // namespace pairkit
