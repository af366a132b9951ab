// One pair per batch entry. A tile holds a run of entries, so the measures serve here unchanged.
#include "pairs/operation.h"
#include "pairs/pairsets/runs.h"
#include "pairs/pairsets/stacked.h"

namespace pairkit {
namespace {

// One operand's rows, and its gradient.
template <class T>
class RowwiseOperand {
 public:
  RowwiseOperand(const Batch& batch, const Array& points, Totals<T>& gradient)
      : batch_(batch), points_(points), spacing_(batch.spacing(points)), gradient_(gradient) {}

  void load(int64_t first, int count, Points<T>& to) const {
    const int64_t d = points_.size(-1);
    if (first % spacing_.length + count > spacing_.length) {
      return to.load_each([&](int c) { return batch_.matrix(points_, first + c); }, count, d);
    }
    Matrix run = batch_.matrix(points_, first);
    run.row_stride = spacing_.stride;
    to.load(run, 0, count, d);
  }

  bool wants_gradient() const { return bool(gradient_); }
  void add_gradient(Place at, int count, const T* rows) { add_by_entry(gradient_, at, count, points_.size(-1), rows); }

 private:
  const Batch& batch_;
  const Array& points_;
  Batch::Spacing spacing_;
  Totals<T>& gradient_;
};

// Turns a tile's pairs into the origin against x - y + shift, so that a norm needs one gradient.
template <class T>
class Differences {
 public:
  explicit Differences(double shift) : shift_(shift) {}

  void apply(const Points<T>& x, const Points<T>& y, Tile<T>& tile) {
    const int64_t d = tile.d;
    T* to = differences_.reserve(tile.columns * d + kLanes<T>);
    if (x.gapless() && y.gapless()) {
      subtract_shifted(x[0], y[0], shift_, tile.columns * d, to);
    } else {
      for (int c = 0; c < tile.columns; ++c) subtract_shifted(x[c], y[c], shift_, d, to + c * d);
    }
    if (std::exchange(columns_, tile.columns) == tile.columns) return;
    tile.x.point_at(origin_.data() ? origin_.data() : origin_.zeroed(d), d, 1, d);
    tile.y.point_at(to, d, tile.columns, d);
  }

 private:
  double shift_;
  int columns_ = 0;  // that the tile points at
  Buffer<T> differences_, origin_;
};

template <class T>
class RowwiseWalker;

class Rowwise : public PairSet {
 public:
  static constexpr Takes kTakes{.one_set = false, .weights = false, .profile = false, .picks = true};

  Rowwise(const Fields& fields, Call& call) : shift(fields.number("shift")) {
    require(call.n() == 1 && call.m() == 1, "row-wise pairs take two single rows");
  }

  void choose_tiles(const Call& call, Plan& plan) const override {
    const int64_t d = call.d();
    const bool subtracts = call.measure_traits.is_stationary;
    require(subtracts || shift == 0, "only a measure of differences takes a shift");
    // A pair costs a horizontal sum for each pass over it.
    if (choose_stack(call, (subtracts ? 14 : 24) + 2.0 * d / call.lanes(), plan)) return;
    plan.layout = subtracts ? Layout::kAlong : Layout::kPaired;
    // Several passes read a tile's points, so they should stay in L1.
    const int64_t fitting = std::clamp<int64_t>(8192 / (d * call.item_bytes) / 4 * 4, 4, 128);
    plan.depth = plan.width = int(fitting);
    plan.divisible = false;
    plan.entry_work = double(tile_work(1, d));
    plan.entry_cost = kPickedCost * plan.entry_work;
    if (call.backward()) plan.scratch = 5 * plan.width * d * call.item_bytes;
  }

  void cut(const Call& call, const Claims&, Plan& plan) const override { cut_in_runs(call, plan); }

  std::unique_ptr<Walker> walker(Operation<float>& call, Scheduler& scheduler) const override {
    return walk(call, scheduler);
  }
  std::unique_ptr<Walker> walker(Operation<double>& call, Scheduler& scheduler) const override {
    return walk(call, scheduler);
  }

  template <class T>
  std::unique_ptr<Walker> walk(Operation<T>& call, Scheduler& scheduler) const {
    if (scheduler.plan.layout == Layout::kStacked) return stacked_walker(call, scheduler, shift);
    return std::make_unique<RowwiseWalker<T>>(*this, call, scheduler);
  }

  const double shift;  // is added to each difference
};

template <class T>
class RowwiseWalker : public Walker {
 public:
  RowwiseWalker(const Rowwise& pairs, Operation<T>& call, Scheduler& scheduler)
      : Walker(scheduler),
        call_(call),
        x1_(call.batch, call.x1, call.x1_gradient),
        x2_(call.batch, call.x2(), call.x2_gradient()),
        measure_(call.measure->copy()),
        reduction_(call.reduction->start(call)),
        differences_(pairs.shift),
        tile_(plan_.layout, call.d(), call.measure_traits.reading) {
    tile_.rows = 1;
  }

  void walk(const Span&, Place at, int64_t entries) override {
    const int count = int(entries);
    tile_.start_panel(at.entry, count);
    const bool subtracts = tile_.layout != Layout::kPaired;
    x1_.load(at.entry, count, subtracts ? x_ : tile_.x);
    x2_.load(at.entry, count, subtracts ? y_ : tile_.y);
    if (subtracts) differences_.apply(x_, y_, tile_);
    measure_->evaluate(tile_, tile_.plane(values_));
    call_.backward() ? backward(at, count) : reduction_->consume_picked({at.entry, count}, values_.data());
    report(tile_work(count, tile_.d));
  }

 private:
  void backward(Place at, int count) {
    const int64_t d = tile_.d, size = count * d + kLanes<T>;
    T* pull = pull_.zeroed(tile_.ld);
    reduction_->supply_picked({at.entry, count}, pull);
    T *of_x1 = x1_sums_.reserve(size), *of_x2 = x2_sums_.reserve(size);
    if (tile_.layout == Layout::kPaired) {
      if (x2_.wants_gradient() && !call_.measure_traits.overwrites_columns) x2_sums_.zeroed(size);
      measure_->differentiate(tile_, values_.data(), pull,
                              {x1_.wants_gradient() ? of_x1 : nullptr, x2_.wants_gradient() ? of_x2 : nullptr});
    } else {
      measure_->differentiate(tile_, values_.data(), pull, {nullptr, x1_sums_.zeroed(size)});
      for (int64_t k = 0; k < count * d; k += kLanes<T>) store(of_x2 + k, T(0) - load(of_x1 + k));
    }
    x1_.add_gradient(at, count, of_x1);
    x2_.add_gradient(at, count, of_x2);
  }

  const Call& call_;
  RowwiseOperand<T> x1_, x2_;
  MeasurePointer<T> measure_;
  std::unique_ptr<Reduction<T>> reduction_;
  Differences<T> differences_;
  Points<T> x_, y_;
  Tile<T> tile_;
  Buffer<T> values_, pull_, x1_sums_, x2_sums_;
};

}  // namespace

PK_PAIR_SET(rowwise, Rowwise);

}  // namespace pairkit
