// The search of a few queries, which wait for memory. One pass takes each row's squared distances, or else its products
// and its length, and bounds its keys from those. Memory is fastest when several distant parts are read at once.
#include "pairs/directions.h"
#include "pairs/reduce.h"
#include "pairs/search/finder.h"

namespace pairkit {
namespace {

template <class T>
class Stream : public Finder<T> {
  using V = Vec<T>;
  static constexpr int kStreams = 4, kHeight = 32;
  static constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

 public:
  Stream(const Operation<T>& call, Walker& walker, bool may_give_up)
      : is_product_(call.measure_traits.is_product),
        subtracts_(!is_product_ && call.measure_traits.reading == Reading::kValues),
        may_give_up_(may_give_up),
        d_(call.d()),
        // Of the key or the lengths' product: a chain in each lane for the product and for the length, and the
        // measure's own error.
        error_(T(d_ / kLanes<T> + 56) * kEpsilon),
        walker_(walker),
        queries_(call.measure_traits.reading) {}

  Offers offers() const override { return Offers::kBounds; }

  bool find(const Task<T>& task, const Region& panel, Selection<T>& selection) override {
    const Distinct& rows = task.rows->distinct;
    const int columns = int(panel.columns());
    task.queries->distinct.load(task.x1, panel.column_begin, columns, queries_);
    T lengths[kStreamWidth];
    for (int c = 0; c < columns; ++c) lengths[c] = length_bound(queries_[c], d_);
    const int64_t length = ceil_div(panel.rows(), kStreams);
    for (int64_t first = 0, next_look = kHeight; first < length; first += kHeight / kStreams) {
      int64_t numbers[kHeight];
      for (int r = 0; r < kHeight; ++r) {
        const int64_t along = first + r / kStreams, place = r % kStreams * length + along;
        numbers[r] = along < length && place < panel.rows() ? rows[panel.row_begin + place] : -1;
      }
      rows_.load_each([&](int r) { return task.x2.from(std::max<int64_t>(numbers[r], 0), 0); }, kHeight, d_);
      for (int r = 0; r < kHeight; r += kStreams) {
        if (subtracts_) {
          for_groups<2>(0, columns, [&]<int Count>(int c) { total<Squared, Count, false>(r, c); });
        } else {
          columns == 1 ? total<Dot, 1, true>(r, 0) : total<Dot, 2, true>(r, 0);
          for_groups<3>(2, columns, [&]<int Count>(int c) { total<Dot, Count, false>(r, c); });
        }
      }
      offer(numbers, lengths, columns, selection);
      walker_.report(tile_work(kHeight * columns, d_));
      if (first < next_look || !may_give_up_) continue;
      next_look = 2 * first;
      // Rows in a narrow cone are all within the error, where their differences would tell them apart.
      if (selection.backlog(columns, 0).pairs > first + 4 * selection.k()) return false;
    }
    tally.streamed += panel.rows() * columns;
    return true;
  }

 private:
  template <class C, int Count, bool WithSquares>
  __attribute__((noinline)) void total(int r, int c) {
    constexpr int kSums = (Count + WithSquares) * kStreams;
    const T *x[Count], *y[kStreams];
    std::copy_n(queries_.data() + c, Count, x), std::copy_n(rows_.data() + r, kStreams, y);
    V sums[kSums] = {};
    const auto step = [&](int64_t k, auto read) __attribute__((always_inline)) {
      PK_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        const V row = in_register(read(y[i] + k));
        PK_UNROLL
        for (int j = 0; j < Count + WithSquares; ++j) {
          sums[j * kStreams + i] = C{}.add_term(sums[j * kStreams + i], row, j < Count ? read(x[j] + k) : row);
        }
      }
    };
    int64_t k = 0;
    for (const int64_t d = d_; k + kLanes<T> <= d; k += kLanes<T>) step(k, [](const T* from) { return load(from); });
    if (k < d_) step(k, [&](const T* from) { return load_first(from, int(d_ - k)); });
    T totals[round_up(kSums, kLanes<T>)];
    sum_each<kSums>(sums, totals);
    for (int j = 0; j < Count; ++j) std::copy_n(totals + j * kStreams, kStreams, totals_[c + j] + r);
    if (WithSquares) std::copy_n(totals + Count * kStreams, kStreams, squares_ + r);
  }

  struct Bounds {
    V lower, upper;
  };

  // Of a vector of rows. A length is NaN if its point holds NaN.
  PK_INLINE Bounds bounds(V total, V squares, T query_length) const {
    constexpr T kLargest = std::numeric_limits<T>::max() / 4;
    const T underflow = underflow_of_squares<T>(d_);
    if (subtracts_)
      return {lesser(splat(kLargest), total) * (1 - error_) - underflow, total * (1 + error_) + underflow};
    const V lengths = root(squares + (is_product_ ? underflow : 0)) * query_length;
    const V key = is_product_ ? -total : 2 - 2 * total / lengths,
            error = is_product_ ? lengths * error_ : splat(2 * error_);
    const Bits<V> is_unknown =
        is_product_ ? lengths > kLargest
                    : ((squares < kLeastSafeSquare<T>) | (squares > 1 / kLeastSafeSquare<T>)) & (lengths == lengths);
    return {is_unknown ? splat(-kInfinity<T>) : key - error, is_unknown ? splat(kInfinity<T>) : key + error};
  }

  void offer(const int64_t* numbers, const T* lengths, int columns, Selection<T>& selection) const {
    for (int c = 0; c < columns; ++c) {
      for (int r = 0; r < kHeight; r += kLanes<T>) {
        const auto [lower, upper] = bounds(load(totals_[c] + r), load(squares_ + r), lengths[c]);
        for (unsigned lanes = lane_mask(lower <= selection.gates()[c]); lanes; lanes &= lanes - 1) {
          const int lane = std::countr_zero(lanes);
          if (numbers[r + lane] >= 0) selection.offer_one(c, lower[lane], upper[lane], numbers[r + lane]);
        }
      }
    }
  }

  const bool is_product_, subtracts_, may_give_up_;
  const int64_t d_;
  const T error_;
  Walker& walker_;
  Points<T> queries_, rows_;
  T totals_[kStreamWidth][kHeight], squares_[kHeight] = {};
};

}  // namespace

template <class T>
FinderPointer<T> make_stream(const Operation<T>& call, Walker& walker, bool may_give_up) {
  return std::make_unique<Stream<T>>(call, walker, may_give_up);
}

template FinderPointer<float> make_stream(const Operation<float>&, Walker&, bool);
template FinderPointer<double> make_stream(const Operation<double>&, Walker&, bool);

}  // namespace pairkit
