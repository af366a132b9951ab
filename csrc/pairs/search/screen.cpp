// The search that bounds every key by an exact product of bytes, for squared distances and for -x.y.
#include "pairs/search/finder.h"
#include "pairs/search/rounded_panel.h"

namespace pairkit {
namespace {

template <class T>
class Screen : public Finder<T> {
  using Floats = Vec<float>;

 public:
  Screen(const Operation<T>& call, Walker& walker, bool may_give_up)
      : d_(call.d()), may_give_up_(may_give_up), walker_(walker), rounder_(call.measure_traits, d_), queries_(d_) {
    plane_.zeroed(kTallest * kScreenStrip);
  }

  Offers offers() const override { return Offers::kBounds; }

  bool find(const Task<T>& task, const Region& panel, Selection<T>& selection) override {
    const Prepared<T>& rows = *task.rows;
    const int columns = int(panel.columns()), strips = int(ceil_div(columns, kScreenStrip));
    rounder_.begin(rows.centre, task.scales.data());
    queries_.fill(columns, [&](int c, uint8_t* to) {
      return rounder_.round_query(task.queries->distinct, task.x1, panel.column_begin + c, to);
    });
    const bool is_rounded = rows.digits.bytes.data();
    const int64_t stride = Digits::stride(d_), row_bytes = is_rounded ? stride : d_ * item_size(task.x2.dtype);
    // The next band waits in L2 beside this one.
    const int height =
        int(std::clamp<int64_t>((48 << 10) / row_bytes / kDigitRows * kDigitRows, 2 * kDigitRows, kTallest));
    if (!is_rounded) band_.reserve(height, d_);
    int64_t seen = 0, next_look = 4 * selection.k();
    for (Bands bands(panel.row_begin, panel.row_end, height, 1); bands;) {
      const Band band = bands.take();
      announce(task, bands.next(), row_bytes);
      ahead_.pace((is_rounded ? 0 : band.rows) + strips * ceil_div(band.rows, kDigitRows));
      if (!is_rounded) rounder_.round_rows(rows.distinct, task.x2, band, band_, 0, ahead_);
      const Digits& digits = is_rounded ? rows.digits : band_;
      const int64_t at = is_rounded ? band.first : 0;
      for (int first = 0; first < columns; first += kScreenStrip) {
        queries_.bound(first, digits.bytes.data() + at * stride, digits.facts.data() + at, band.rows, ahead_,
                       plane_.data());
        offer(rows.distinct, band, digits.facts.data() + at, first, std::min(columns - first, kScreenStrip), selection);
      }
      walker_.report(tile_work(band.rows * columns, d_));
      if ((seen += band.rows) < next_look || !may_give_up_) continue;
      next_look = std::min(seen + seen / 2, panel.rows());
      if (selection.backlog() > columns * affordable(seen, panel.rows(), selection.k())) {
        walker_.report(-tile_work(seen * columns, d_));
        return false;
      }
    }
    tally.screened += panel.rows() * columns;
    return true;
  }

 private:
  static constexpr int kTallest = 16 * kDigitRows;

  // The pairs that a query may have left to measure. Each costs about ten of a scan's. At first more pass, as the gates
  // are still high.
  static int64_t affordable(int64_t seen, int64_t rows, int64_t k) {
    return seen / 16 + 2 * k + std::min(16 * k, rows / 16) * (rows - seen) / rows;
  }

  void announce(const Task<T>& task, Band next, int64_t row_bytes) {
    const Prepared<T>& rows = *task.rows;
    ahead_.clear();
    if (const uint8_t* digits = rows.digits.bytes.data()) {
      ahead_.add(reinterpret_cast<const char*>(digits + next.first * row_bytes), next.rows * row_bytes);
      ahead_.add(reinterpret_cast<const char*>(rows.digits.facts.data() + next.first), next.rows * sizeof(Rounded));
      return;
    }
    for (int r = 0; r < next.rows && task.x2.column_stride == 1; ++r) {
      ahead_.add(task.x2.at(rows.distinct[next.first + r], 0), row_bytes);
    }
  }

  void offer(const Distinct& rows, Band band, const Rounded* facts, int strip, int columns,
             Selection<T>& selection) const {
    // Rounding keeps the order, so a bound that passes a gate passes it as a float too.
    const auto gates = [&](int first) {
      return as_floats<T>(strip + first, [&](int64_t c) { return load(selection.gates() + c); });
    };
    sift(
        plane_.data(), band.rows, columns, kScreenStrip, gates, [](int, Floats) {},
        [&](int first, int r, Floats lower) {
          const Floats upper = queries_.upper(strip + first, facts[r], lower);
          for (unsigned lanes = lane_mask(lower <= gates(first)); lanes; lanes &= lanes - 1) {
            const int lane = std::countr_zero(lanes);
            selection.add(strip + first + lane, lower[lane], upper[lane], rows[band.first + r]);
          }
        });
  }

  const int64_t d_;
  const bool may_give_up_;
  Walker& walker_;
  Rounder<T> rounder_;
  RoundedPanel queries_;
  Digits band_;
  Ahead ahead_;
  Buffer<float> plane_;
};

}  // namespace

template <class T>
FinderPointer<T> make_screen(const Operation<T>& call, Walker& walker, bool may_give_up) {
  return std::make_unique<Screen<T>>(call, walker, may_give_up);
}

template FinderPointer<float> make_screen(const Operation<float>&, Walker&, bool);
template FinderPointer<double> make_screen(const Operation<double>&, Walker&, bool);

}  // namespace pairkit
