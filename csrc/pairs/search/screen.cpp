// The search that bounds every key by an exact product of bytes, for squared distances and for -x.y.
#include "pairs/search/finder.h"
#include "pairs/search/rounded_panel.h"
#include "pairs/search/sift.h"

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
    const int columns = int(panel.columns());
    rounder_.begin(task.rows->centre, task.scales.data());
    queries_.fill(columns, [&](int first, int count, uint8_t* digits, Rounded* facts) {
      rounder_.round_queries(task.queries->distinct, task.x1, {panel.column_begin + first, count}, digits, facts);
    });
    // A few queries go ahead, so that a defeat costs little.
    if (may_give_up_ && !is_proven_ && columns >= 4 * kScouts) {
      if (!screen(task, panel, kScouts, std::min<int64_t>(panel.rows() / 4, 3000), selection)) return false;
      selection.restart();
    }
    if ((is_proven_ = screen(task, panel, columns, panel.rows(), selection))) tally.screened += panel.rows() * columns;
    return is_proven_;
  }

 private:
  static constexpr int kTallest = 16 * kDigitRows, kScouts = std::max(kScreenStrip, 32);

  // The first queries against `most` of the rows. Returns false if it gives up.
  bool screen(const Task<T>& task, const Region& panel, int columns, int64_t most, Selection<T>& selection) {
    const Prepared<T>& rows = *task.rows;
    const bool is_rounded = rows.digits.bytes.data();
    const int64_t stride = Digits::stride(d_), row_bytes = is_rounded ? stride : d_ * item_size(task.x2.dtype);
    // The next band waits in L2 beside this one.
    const int height =
        int(std::clamp<int64_t>((48 << 10) / row_bytes / kDigitRows * kDigitRows, 2 * kDigitRows, kTallest));
    if (!is_rounded) band_.reserve(height, d_);
    // A few queries wait for memory, which is faster in long runs.
    Bands bands(panel.row_begin, panel.row_end, height, columns <= kScreenStrip ? 16 : 1);
    for (int64_t seen = 0, next_look = 2 * kTallest; seen < most;) {
      const Band band = bands.take();
      announce(task, bands.next(), row_bytes);
      ahead_.pace((is_rounded ? 0 : band.rows * rounder_.steps()) +
                  ceil_div(columns, kScreenStrip) * ceil_div(band.rows, kDigitRows));
      if (!is_rounded) rounder_.round_rows(rows.distinct, task.x2, band, band_, 0, ahead_);
      const Digits& digits = is_rounded ? rows.digits : band_;
      const int64_t at = is_rounded ? band.first : 0;
      for (int first = 0; first < columns; first += kScreenStrip) {
        queries_.bound(first, digits.bytes.data() + at * stride, digits.facts.data() + at, band.rows, ahead_,
                       plane_.data());
        offer(rows.distinct, band, digits.facts.data() + at, first, std::min(columns - first, kScreenStrip), selection);
      }
      const int64_t work = tile_work(columns, d_);
      walker_.report(band.rows * work);
      seen += band.rows;
      if ((seen < next_look && seen < most) || !may_give_up_) continue;
      next_look = seen + seen / 2;
      const bool gives_up = is_defeated(selection.backlog(columns, height), selection.k(), height, seen, panel.rows());
      if (gives_up || (seen >= most && most < panel.rows())) walker_.report(-seen * work);
      if (gives_up) return false;
    }
    return true;
  }

  // Whether the scan of all the rows would take less than finishing.
  bool is_defeated(Backlog backlog, int64_t k, int height, int64_t seen, int64_t rows) const {
    const double done = double(seen) / double(rows);
    // At first more pass, as the gates are still high. A crowd will pass however low they fall.
    const double warming = 2.0 * k + std::min(16.0 * k, rows / 16.0) * (1 - done);
    const double share =
        std::max((backlog.pairs - warming) / seen, (backlog.crowd - 1) / std::max<int64_t>(seen - height, 1));
    // In pairs of the scan: what the products cost, and a pair that is listed and measured.
    const double product = 0.35 + 10.0 / d_, survivor = 18 + 2200.0 / d_;
    return (1 - done) * (product + share * survivor) + done * share * survivor / 2 > 1;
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
          selection.offer(strip + first, lane_mask(lower <= gates(first)), lower, upper, rows[band.first + r]);
        });
  }

  const int64_t d_;
  const bool may_give_up_;
  bool is_proven_ = false;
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
