// The tile walk, forward and backward: load points -> measure -> profile -> reduction.
#include "pairs/bands.h"
#include "pairs/collector.h"
#include "pairs/operation.h"
#include "pairs/pairsets/stacked.h"
#include "pairs/pairsets/tiled.h"
#include "pairs/products.h"
#include "pairs/terms/profile.h"

namespace pairkit {
namespace {

template <class T>
class TileWalker : public Walker {
  using Needs = typename Measure<T>::Needs;

 public:
  TileWalker(Operation<T>& call, Scheduler& scheduler)
      : Walker(scheduler),
        call_(call),
        traits_(call.reduction_traits),
        diagonal_share_(call.pairs->has_diagonal() ? 0.5 : 0),
        tile_(plan_.layout, call.d(), call.measure_traits.reading),
        measure_(call.measure->copy()),
        profile_(profile_of(call)),
        reduction_(call.reduction->start(call)),
        collector_(plan_.transposed ? &call.x2_gradient() : &call.x1_gradient,
                   plan_.transposed ? &call.x1_gradient : &call.x2_gradient(), &call.weights_gradient) {
    tile_.triangle = plan_.triangle;
    tile_.expands = plan_.expand;
    if (plan_.expand_gradient)
      products_ = std::make_unique<Products<T>>(collector_.rows(), collector_.columns(), plan_.gathered_rows);
  }

  void walk(const Span& span, Place at, int64_t) override {
    if (at.entry != entry_) load_entry(at.entry);
    for (int64_t c = span.column_begin; c < span.column_end; c += span.width) {
      const int64_t column_end = std::min(c + span.width, span.column_end);
      const int64_t row_end = plan_.triangle ? std::min(span.row_end, column_end) : span.row_end;
      if (span.row_begin >= row_end && plan_.triangle) continue;
      tile_.load_columns(columns_, c, int(column_end - c));
      reduction_->begin_panel(tile_, at);
      for (Bands bands(span.row_begin, row_end, plan_.height); bands;) {
        const Band now = bands.take(), next = bands.next();
        tile_.load_rows(rows_, now.first, now.rows);
        call_.backward() ? backward(at, next) : forward(next);
        report(tile_work(tile_.rows * tile_.columns, tile_.d));
      }
      end_panel(at);
    }
  }

  void forget() override { entry_ = -1; }

 private:
  void load_entry(int64_t entry) {
    entry_ = entry;
    rows_ = call_.batch.matrix(call_.x1, entry);
    columns_ = call_.batch.matrix(call_.x2(), entry);
    if (plan_.transposed) std::swap(rows_, columns_);
    if (call_.params) profile_->load(call_.batch.matrix(call_.params, entry));
    if (!call_.weights) return;
    call_.batch.matrix(call_.weights, entry).read(0, 0, tile_.d, weights_.reserve(tile_.d));
    tile_.weights = weights_.data();
  }

  void end_panel(Place at) {
    reduction_->end_panel(tile_, at);
    if (products_) products_->flush();
    collector_.end_panel(tile_, at);
    if (!call_.backward() && traits_.is_by_query()) reduction_->complete(tile_, at);
  }

  // Requests the next tile's points, and what the reduction will touch for it.
  void announce(Band next) {
    tile_.ahead.clear();
    if (next.rows == 0 || call_.n() * call_.m() < Ahead::kWorthwhile || tile_.layout != Layout::kAcross) return;
    const int64_t row_bytes = tile_.d * item_size(rows_.dtype);
    for (int r = 0; r < next.rows && rows_.column_stride == 1 && row_bytes >= 256; ++r) {
      tile_.ahead.add(rows_.at(next.first + r, 0), row_bytes);
    }
    reduction_->announce(tile_, next.first, next.rows);
  }

  T* measured_planes() { return measured_.reserve(int64_t(call_.measure_traits.planes) * tile_.size()); }

  void forward(Band next) {
    // Without the expansion, only narrow tiles go straight to the result, and they prefetch for themselves.
    announce(plan_.expand ? next : Band{});
    const Lines<T> destination = reduction_->destination(tile_);
    if (destination.first && !call_.params && measure_->evaluate_into(tile_, destination)) return;
    // A profile's arithmetic hides its own stores.
    const bool writes = destination.first && call_.params;
    if (!plan_.expand && !writes) announce(next);
    T* measured = measured_planes();
    measure_->evaluate(tile_, measured);
    if (writes) return profile_->write(tile_, measured, destination);
    reduction_->consume(tile_, profile_->replace(tile_, measured));
  }

  // The tile's values for backward, or null if nothing needs them.
  T* measure_again() {
    T* measured = measured_planes();
    const Needs needs = call_.params || reduction_->needs_values() ? Needs::kEvaluation : measure_->needs();
    // The expanded gradient's guard can use them, but is not worth computing them for.
    if (needs == Needs::kNothing)
      return plan_.expand_gradient && reduction_->recall(tile_, measured) ? measured : nullptr;
    if (needs == Needs::kEvaluation || !reduction_->recall(tile_, measured)) measure_->evaluate(tile_, measured);
    return measured;
  }

  void backward(Place at, Band next) {
    T *measured = measure_again(), *pull = tile_.plane(pull_);
    T* kernel = reduction_->needs_values() ? profile_->values(tile_, measured) : nullptr;
    reduction_->supply(tile_, kernel, pull);
    tile_.trim(pull, diagonal_share_);
    pull = profile_->pull_back(tile_, measured, kernel, pull, call_.params_gradient, at);
    if (!collector_.any()) return;
    announce(next);
    if (products_ && measured) {
      products_->begin_tile(tile_, at);
      if (measure_->differentiate_into(tile_, measured, pull, *products_)) return;
    }
    measure_->differentiate(tile_, measured, pull, collector_.begin_tile(tile_));
    collector_.end_tile(tile_, at);
  }

  Operation<T>& call_;
  const ReductionTraits& traits_;
  const T diagonal_share_;
  int64_t entry_ = -1;
  Matrix rows_{}, columns_{};
  Tile<T> tile_;
  MeasurePointer<T> measure_;
  std::unique_ptr<Profile<T>> profile_;
  std::unique_ptr<Reduction<T>> reduction_;
  Collector<T> collector_;
  std::unique_ptr<Products<T>> products_;
  Buffer<T> weights_, measured_, pull_;
};

template <class T>
std::unique_ptr<Walker> walker_of_tiles(Operation<T>& operation, Scheduler& scheduler) {
  if (scheduler.plan.layout == Layout::kStacked) return stacked_walker(operation, scheduler);
  return std::make_unique<TileWalker<T>>(operation, scheduler);
}

}  // namespace

std::unique_ptr<Walker> Tiled::walker(Operation<float>& operation, Scheduler& scheduler) const {
  return walker_of_tiles(operation, scheduler);
}

std::unique_ptr<Walker> Tiled::walker(Operation<double>& operation, Scheduler& scheduler) const {
  return walker_of_tiles(operation, scheduler);
}

}  // namespace pairkit
