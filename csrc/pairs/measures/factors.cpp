// The measures of a product's factors. Each reads its own run of the features, and fills a plane of its own.
#include <numeric>

#include "pairs/measures/measure.h"

namespace pairkit {
namespace {

template <class T>
class FactorMeasures : public Measure<T> {
  struct Part {
    MeasurePointer<T> measure;
    int64_t first, width;
    std::unique_ptr<Tile<T>> tile;
  };

 public:
  static constexpr bool kNeedsProfile = true;

  explicit FactorMeasures(const Fields& listed) {
    for (int f = 0; f < listed.size(); ++f) {
      const Fields factor = listed[f], fields = factor.record("measure");
      const MeasureKind& kind = Table<MeasureKind>::find(fields.name());
      require(kind.takes_weights && !kind.needs_picked_pairs && !kind.needs_profile, "the measure is no factor's");
      const int64_t width = factor.integer("width"), terms = factor.integer("terms");
      require(width > 0 && width < kWidest && terms > 0 && terms < kWidest, "a factor needs features and terms");
      parts_.push_back({kind.read.get<T>()(fields), width_, width, nullptr});
      require(parts_.back().measure->traits().reading == Reading::kValues, "the measure is no factor's");
      counts_.push_back(int(terms));
      width_ += width;
    }
    require(parts_.size() > 1, "a product has at least two factors");
  }
  FactorMeasures(const FactorMeasures& other) : Measure<T>(other), counts_(other.counts_), width_(other.width_) {
    for (const Part& part : other.parts_) parts_.push_back({part.measure->copy(), part.first, part.width, nullptr});
  }

  MeasureTraits traits() const override { return {.planes = int(parts_.size())}; }
  std::span<const int> term_counts() const override { return counts_; }
  bool fits(int64_t d, int64_t terms) const override {
    return d == width_ && terms == std::accumulate(counts_.begin(), counts_.end(), int64_t(0));
  }

  void evaluate(Tile<T>& tile, T* value) override {
    for (Part& part : parts_) {
      if (!part.tile) part.tile = std::make_unique<Tile<T>>(tile.layout, part.width);
      part.tile->view(tile, part.first);
      part.measure->evaluate(*part.tile, std::exchange(value, value + tile.size()));
    }
  }

  void differentiate(Tile<T>& tile, const T* value, T* pull, const Partials<T>& to) override {
    const bool by_feature = tile.layout == Layout::kAcross;
    for (Part& part : parts_) {
      const int64_t width = part.width;
      Partials<T> own;
      if (to.rows) own.rows = rows_.reserve(tile.rows * width + kLanes<T>);
      if (to.weights) own.weights = weights_.reserve(width + kLanes<T>);
      if (to.columns)
        own.columns =
            by_feature ? to.columns + part.first * tile.ld : columns_.zeroed(tile.columns * width + kLanes<T>);
      part.measure->differentiate(*part.tile, value, pull, own);
      value += tile.size(), pull += tile.size();

      if (to.weights) std::copy_n(own.weights, width, to.weights + part.first);
      for (int r = 0; r < tile.rows && to.rows; ++r)
        std::copy_n(own.rows + r * width, width, to.rows + r * tile.d + part.first);
      for (int c = 0; c < tile.columns && to.columns && !by_feature; ++c) {
        for (int64_t k = 0; k < width; ++k) to.columns[c * tile.d + part.first + k] += own.columns[c * width + k];
      }
    }
  }

 private:
  static constexpr int64_t kWidest = int64_t(1) << 31;

  std::vector<Part> parts_;
  std::vector<int> counts_;
  int64_t width_ = 0;
  Buffer<T> rows_, columns_, weights_;
};

}  // namespace

PK_MEASURE(factors, FactorMeasures<T>(fields.record("factors")));

}  // namespace pairkit
