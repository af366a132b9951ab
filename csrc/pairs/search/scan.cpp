// The search that computes every key, for any measure.
#include "pairs/bands.h"
#include "pairs/bits.h"
#include "pairs/search/finder.h"
#include "pairs/search/sift.h"

namespace pairkit {
namespace {

template <class T>
class Scan : public Finder<T> {
  using V = Vec<T>;

 public:
  Scan(const Operation<T>& call, const Plan& plan, Walker& walker)
      : call_(call),
        traits_(call.measure_traits),
        height_(plan.height),
        walker_(walker),
        tile_(plan.layout, call.d(), traits_.reading),
        keys_(call.measure->key_measure(bool(call.weights))) {
    if (!keys_) keys_ = call.measure->copy();
    tile_.expands = plan.expand;
  }

  Offers offers() const override {
    return traits_.is_product                   ? Offers::kBounds
           : traits_.is_exact && !call_.weights ? Offers::kInOrder
                                                : Offers::kEstimates;
  }

  bool find(const Task<T>& task, const Region& panel, Selection<T>& selection) override {
    const Distinct& rows = task.rows->distinct;
    const Matrix packed{reinterpret_cast<char*>(task.rows->bits.data()), Dtype::kBits,
                        packed_bytes(traits_.reading, tile_.d), 1};
    const Matrix& matrix = packed.data ? packed : task.x2;
    tile_.weights = task.weights.data();
    tile_.start_panel(panel.column_begin, int(panel.columns()));
    task.queries->distinct.load(task.x1, panel.column_begin, tile_.columns, tile_.y);
    if (traits_.is_product) find_lengths(tile_.y, tile_.columns, tile_.ld, column_lengths_);
    // A few queries wait for memory, which is fastest when it is read in order.
    const bool are_many = tile_.columns >= kLanes<T>, in_order = offers() == Offers::kInOrder;
    if (in_order && are_many && selection.k() > 0 && traits_.norm > 0 &&
        panel.rows() > 64 * (selection.k() + height_)) {
      // Sorted rows could each be nearer than the last, so a sample lowers the gates first. Counts have too few values
      // for that.
      scan(rows, matrix, Bands(panel.row_begin, panel.row_end, height_, 1), panel.rows() / 32, selection);
      selection.restart();
    }
    scan(rows, matrix, Bands(panel.row_begin, panel.row_end, height_, are_many && !in_order && selection.k() > 0),
         panel.rows(), selection);
    tally.scanned += panel.rows() * panel.columns();
    return true;
  }

 private:
  void scan(const Distinct& rows, const Matrix& matrix, Bands bands, int64_t most, Selection<T>& selection) {
    for (; most > 0; most -= tile_.rows) {
      const Band band = bands.take();
      tile_.first_row = band.first, tile_.rows = band.rows;
      rows.load(matrix, band.first, band.rows, tile_.x);
      announce(rows, matrix, bands.next());
      T* keys = tile_.plane(plane_);
      keys_->evaluate(tile_, keys);
      traits_.is_product ? offer_bounds(rows, keys, selection) : offer_keys(rows, keys, selection);
      walker_.report(tile_work(tile_.rows * tile_.columns, tile_.d));
    }
  }

  void announce(const Distinct& rows, const Matrix& matrix, Band next) {
    tile_.ahead.clear();
    const int64_t bytes = matrix.dtype == Dtype::kBits ? matrix.row_stride : tile_.d * item_size(matrix.dtype);
    if (call_.n() * call_.m() < Ahead::kWorthwhile || tile_.layout != Layout::kAcross) return;
    for (int r = 0; r < next.rows && matrix.column_stride == 1 && bytes >= 256; ++r) {
      tile_.ahead.add(matrix.at(rows[next.first + r], 0), bytes);
    }
  }

  void offer_keys(const Distinct& rows, const T* keys, Selection<T>& selection) const {
    sift(
        keys, tile_.rows, tile_.columns, tile_.ld, [&](int first) { return load(selection.gates() + first); },
        [&](int first, V least) {
          if (selection.wants_any_one()) selection.narrow(first, least);
        },
        [&](int first, int r, V line) { selection.offer(first, line, rows[tile_.first_row + r]); });
  }

  // A product in a tile, and that of the pair alone, are each within 32 eps of the lengths' product.
  void offer_bounds(const Distinct& rows, T* keys, Selection<T>& selection) {
    constexpr T kError = 72 * std::numeric_limits<T>::epsilon(), kMayOverflow = std::numeric_limits<T>::max() / 4;
    const T *across = column_lengths_.data(), *down = find_lengths(tile_.x, tile_.rows, 0, row_lengths_);
    for (int r = 0; r < tile_.rows; ++r) {
      const auto lower = [length = down[r]](V key, V other) {
        return length * other > kMayOverflow ? splat(-kInfinity<T>) : key - length * other * kError;
      };
      map_planes(tile_.ld, keys + r * tile_.ld, lower, keys + r * tile_.ld, across);
    }
    const auto gates = [&](int first) { return load(selection.gates() + first); };
    sift(
        keys, tile_.rows, tile_.columns, tile_.ld, gates, [](int, V) {},
        [&](int first, int r, V lower) {
          const V upper = lower + down[r] * load(across + first) * (2 * kError);
          selection.offer(first, lane_mask(lower <= gates(first)), lower, upper, rows[tile_.first_row + r]);
        });
  }

  const T* find_lengths(const Points<T>& points, int count, int ld, Buffer<T>& lengths) const {
    T* to = lengths.zeroed(std::max(count, ld));
    for (int i = 0; i < count; ++i) to[i] = length_bound(points[i], tile_.d);
    return to;
  }

  const Call& call_;
  const MeasureTraits& traits_;
  const int height_;
  Walker& walker_;
  Tile<T> tile_;
  MeasurePointer<T> keys_;
  Buffer<T> plane_, row_lengths_, column_lengths_;
};

}  // namespace

template <class T>
FinderPointer<T> make_scan(const Operation<T>& call, const Plan& plan, Walker& walker) {
  return std::make_unique<Scan<T>>(call, plan, walker);
}

template FinderPointer<float> make_scan(const Operation<float>&, const Plan&, Walker&);
template FinderPointer<double> make_scan(const Operation<double>&, const Plan&, Walker&);

}  // namespace pairkit
