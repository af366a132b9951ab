// The search for the one nearest of a few rows, such as centres. It bounds each squared distance by the expansion, in
// floats, and keeps a query's two least bounds as it goes. The second nearly always rules out all rows but one.
#include "pairs/bands.h"
#include "pairs/reduce.h"
#include "pairs/search/finder.h"

namespace pairkit {
namespace {

template <class T>
class LeastTwo : public Finder<T> {
  using V = Vec<T>;
  // A bound's bits, whose lowest hold its row. As integers they keep their order, unless both are below 0.
  using Tagged = Lane<Bits<V>>;
  static constexpr int kHeight = 256;
  static constexpr T kEpsilon = std::numeric_limits<T>::epsilon(), kLargestNorm = std::numeric_limits<T>::max() / 8;
  // A query in doubt measures all of a band's rows. Beyond one in so many, the scan is faster.
  static constexpr int kDoubtfulShare = 48;

 public:
  LeastTwo(const Operation<T>& call, Walker& walker, bool may_give_up)
      : may_give_up_(may_give_up),
        d_(call.d()),
        stride_(round_up(d_, kLanes<T>)),
        // Of |x|^2 + |y|^2: the chain of products, the norms, centring, and the bound's own steps.
        error_(T(2 * d_ + 16) * kEpsilon),
        underflow_(8 * T(d_) * std::numeric_limits<T>::min()),
        walker_(walker),
        points_(call.measure_traits.reading) {
    std::iota(tags_, tags_ + kHeight, 0);
  }

  Offers offers() const override { return Offers::kBounds; }

  bool find(const Task<T>& task, const Region& panel, Selection<T>& selection) override {
    const int columns = int(panel.columns());
    load_queries(task, panel.column_begin, columns);
    int64_t doubtful = 0, bands_met = 0;
    for (Bands bands(panel.row_begin, panel.row_end, kHeight); bands;) {
      const Band band = bands.take();
      if (!load_rows(task, band)) return false;
      int count = 0;
      for (int c = 0; c < columns; c += kStrip<T>) count = offer_strip(task, band, c, columns, count, selection);
      if ((doubtful += count) > ++bands_met * columns / kDoubtfulShare + 1 && may_give_up_) return false;
      for (const int c : std::span(doubtful_, count)) {
        for (int r = 0; r < band.rows; ++r)
          selection.offer_one(c, -kInfinity<T>, kInfinity<T>, task.rows->distinct[band.first + r]);
      }
      walker_.report(tile_work(band.rows * columns, d_));
    }
    tally.expanded += panel.rows() * columns;
    return true;
  }

 private:
  void load_queries(const Task<T>& task, int64_t first, int count) {
    const int ld = int(round_up(count, kStrip<T>));
    const T *centre = task.rows->centre.point.data(), *scales = task.scales.data();
    T* strips = strips_.reserve(ld * d_);
    task.queries->distinct.load(task.x1, first, count, points_);
    pack(points_.data(), count, ld, d_, kStrip<T>, strips);
    for (int c = 0; c < ld; c += kLanes<T>) {
      T* at = strips + c / kStrip<T> * kStrip<T> * d_ + c % kStrip<T>;
      V norm{};
      for (int64_t k = 0; k < d_; ++k, at += kStrip<T>) {
        const V centred = (load(at) - centre[k]) * (scales ? scales[k] : 1);
        store(at, centred), norm = mul_add(centred, centred, norm);
      }
      store(column_norms_ + c, norm);
    }
  }

  // Centres and negates them. Returns false if one is too large, or holds NaN.
  bool load_rows(const Task<T>& task, Band band) {
    // A few rows are one band, which serves every panel.
    const std::array<int64_t, 4> place{task.entry, task.window.row_begin, band.first, band.rows};
    if (loaded_ == place) return true;
    loaded_ = {};
    const T *centre = task.rows->centre.point.data(), *scales = task.scales.data();
    T* to = rows_.reserve(band.rows * stride_);
    task.rows->distinct.load(task.x2, band.first, band.rows, points_);
    for (int r = 0; r < band.rows; ++r, to += stride_) {
      V squares{};
      for (int64_t k = 0; k < d_; k += kLanes<T>) {
        const V centred =
            (load_features(points_[r], k, d_) - load(centre + k)) * (scales ? load(scales + k) : splat(T(1)));
        store(to + k, -centred), squares = mul_add(centred, centred, squares);
      }
      if (!((row_norms_[r] = sum_lanes(squares)) < kLargestNorm)) return false;
      row_terms_[r] = row_norms_[r] * ((1 - error_) / 2);
    }
    loaded_ = place;
    return true;
  }

  // They are of half the key, which spares the products a factor.
  __attribute__((noinline)) void find_least_two(int c, int rows, Vec<Tagged>* least, Vec<Tagged>* second) const {
    Vec<Tagged> low[kStripVectors], high[kStripVectors];
    T column_terms[kStrip<T>];
    PK_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      low[v] = high[v] = Vec<Tagged>(splat(kInfinity<T>));
      store(column_terms + v * kLanes<T>, load(column_norms_ + c + v * kLanes<T>) * ((1 - error_) / 2) - underflow_);
    }
    for_groups<4>(0, rows, [&]<int Rows>(int first) __attribute__((always_inline)) {
      const T* x[Rows];
      V lower[Rows][kStripVectors];
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        x[r] = rows_.data() + (first + r) * stride_;
        PK_UNROLL
        for (int v = 0; v < kStripVectors; ++v)
          lower[r][v] = row_terms_[first + r] + load(column_terms + v * kLanes<T>);
      }
      add_chain<Rows, false, Dot, T>({}, x, strips_.data() + c * d_, nullptr, 0, d_, nullptr, 0, lower);
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        PK_UNROLL
        for (int v = 0; v < kStripVectors; ++v) {
          const Vec<Tagged> tagged = (Vec<Tagged>(lower[r][v]) & -kHeight) | tags_[first + r];
          // Without the pins, GCC reorders these and runs out of registers.
          high[v] = in_register(lesser(high[v], greater(low[v], tagged))), low[v] = in_register(lesser(low[v], tagged));
        }
      }
    });
    PK_UNROLL
    for (int v = 0; v < kStripVectors; ++v) least[v] = low[v], second[v] = high[v];
  }

  // Lists the queries that are in doubt instead, after `count` others, and returns their number.
  int offer_strip(const Task<T>& task, Band band, int first, int columns, int count, Selection<T>& selection) {
    Vec<Tagged> least[kStripVectors], second[kStripVectors];
    find_least_two(first, band.rows, least, second);
    for (int v = 0; v < kStripVectors && first < columns; ++v, first += kLanes<T>) {
      const Vec<Tagged> rows = least[v] & (kHeight - 1);
      const V lower = 2 * V(least[v] & -kHeight), own_norms = load(column_norms_ + first);
      V norms = own_norms;
      for (int lane = 0; lane < kLanes<T>; ++lane) norms[lane] += row_norms_[std::min<int>(rows[lane], band.rows - 1)];
      const V upper = greater(lower, V{}) * (1 + 2 * kHeight * kEpsilon) + (2 * error_ * norms + 4 * underflow_);
      const V gates = load(selection.gates() + first);
      const unsigned settled = lane_mask((own_norms < kLargestNorm) &
                                         (2 * V(second[v] & -kHeight) > lesser(selection.widened(upper), gates)));
      const unsigned passing = lane_mask(lower <= gates);
      for (int lane = 0; lane < std::min(kLanes<T>, columns - first); ++lane) {
        if (!(settled >> lane & 1)) {
          doubtful_[count++] = first + lane;
        } else if (passing >> lane & 1) {
          selection.offer_one(first + lane, lower[lane], upper[lane], task.rows->distinct[band.first + rows[lane]]);
        }
      }
    }
    return count;
  }

  const bool may_give_up_;
  const int64_t d_, stride_;
  const T error_, underflow_;
  Walker& walker_;
  Points<T> points_;
  std::array<int64_t, 4> loaded_{};
  Buffer<T> strips_, rows_;
  T column_norms_[kMaxSide], row_norms_[kHeight], row_terms_[kHeight];
  Tagged tags_[kHeight];
  int doubtful_[kMaxSide];
};

}  // namespace

template <class T>
FinderPointer<T> make_least_two(const Operation<T>& call, Walker& walker, bool may_give_up) {
  return std::make_unique<LeastTwo<T>>(call, walker, may_give_up);
}

template FinderPointer<float> make_least_two(const Operation<float>&, Walker&, bool);
template FinderPointer<double> make_least_two(const Operation<double>&, Walker&, bool);

}  // namespace pairkit
