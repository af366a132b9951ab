#include "pairs/pairsets/stacked.h"

#include "pairs/operation.h"
#include "pairs/pairsets/runs.h"
#include "pairs/terms/term_sum.h"

namespace pairkit {
namespace {

// Several passes read a tile's points and planes, so they should stay in L1, and must stay in L2.
constexpr int64_t kStackBytes = 12 << 10, kMostStackBytes = 192 << 10;
// Work, in the units of tile_work(), that takes about a cycle.
constexpr double kWorkPerCycle = 24;

int64_t stacked_pairs(const Call& call) {
  return call.one_set() ? call.n() * (call.n() + (call.pairs->has_diagonal() ? 1 : -1)) / 2 : call.n() * call.m();
}

// The matrices of one tensor, for a run of entries.
template <class T>
class StackedPoints {
 public:
  StackedPoints(const Batch& batch, const Array& points)
      : batch_(batch), points_(points), spacing_(batch.spacing(points)) {}

  T* load(int64_t first, int count, int ld) {
    const int64_t n = points_.size(-2), d = points_.size(-1), width = n * d;
    T* stacked = stacked_.reserve(width * ld);
    const Matrix start = batch_.matrix(points_, first);
    const bool is_even = first % spacing_.length + count <= spacing_.length;
    const bool is_one_row = n == 1 || start.row_stride == d * start.column_stride;
    if (is_even && start.holds<T>()) {
      for (int64_t i = 0; i < (is_one_row ? 1 : n); ++i)
        stack_entries(start.row<T>(i), spacing_.stride, count, is_one_row ? width : d, stacked + i * d * ld, ld);
      return stacked;
    }
    T* copies = copies_.reserve(count * width);
    if (is_even && is_one_row && spacing_.stride == width * start.column_stride) {
      start.read(0, 0, count * width, copies);
    } else {
      for (int e = 0; e < count; ++e) {
        const Matrix matrix = batch_.matrix(points_, first + e);
        for (int64_t i = 0; i < (is_one_row ? 1 : n); ++i)
          matrix.read(i, 0, is_one_row ? width : d, copies + e * width + i * d);
      }
    }
    stack_entries(copies, width, count, width, stacked, ld);
    return stacked;
  }

 private:
  const Batch& batch_;
  const Array& points_;
  Batch::Spacing spacing_;
  Buffer<T> copies_, stacked_;
};

template <class T>
class StackedWalker : public Walker {
 public:
  StackedWalker(Operation<T>& call, Scheduler& scheduler, double shift)
      : Walker(scheduler),
        call_(call),
        shift_(shift),
        n_(int(call.n())),
        mirrors_(call.one_set() && call.pairs->has_diagonal()),
        outputs_(int(mirrors_ ? n_ * n_ : stacked_pairs(call))),
        x1_(call.batch, call.x1),
        x2_(call.batch, call.x2()),
        tile_(Layout::kStacked, call.d()),
        measure_(call.measure->copy()),
        profile_(call.terms, call.reduction_traits.form),
        reduction_(call.reduction->start(call)) {
    Stack<T>& stack = tile_.stack;
    stack.x_points = n_, stack.y_points = int(call.m());
    stack.pairs.reserve(stacked_pairs(call));
    for (int i = 0; i < n_; ++i) {
      for (int j = call.one_set() ? i + !mirrors_ : 0; j < stack.y_points; ++j) stack.pairs.push_back({i, j});
    }
    tile_.rows = int(stack.pairs.size());
    if (call.params) profile_.load(call.batch.matrix(call.params, 0));
  }

  void walk(const Span&, Place at, int64_t entries) override {
    tile_.start_panel(at.entry, int(entries));
    load_points(at.entry);
    const Picks picks{at.entry * outputs_, tile_.columns * outputs_};
    T* measured = tile_.plane(measured_);
    const bool needs_values = !call_.backward() || call_.params || measure_->needs() != Measure<T>::Needs::kNothing;
    if (needs_values) measure_->evaluate(tile_, measured);
    call_.backward() ? backward(at, picks, needs_values ? measured : nullptr) : forward(picks, measured);
    report(int64_t(plan_.entry_work) * entries);
  }

 private:
  void load_points(int64_t first) {
    Stack<T>& stack = tile_.stack;
    T* x = x1_.load(first, tile_.columns, tile_.ld);
    stack.x = x;
    stack.y = call_.one_set() ? x : x2_.load(first, tile_.columns, tile_.ld);
    if (shift_ == 0) return;
    subtract_shifted(x, stack.y, shift_, tile_.d * tile_.ld, x);
    stack.y = origin_.data() ? origin_.data() : origin_.zeroed(tile_.d * plan_.width);
  }

  // Calls visit(its line in the plane, its own in the square, its mirror's) for each pair of one set.
  template <class Visit>
  void for_each_mirrored(T* plane, T* square, Visit visit) const {
    for (const auto [i, j] : tile_.stack.pairs) {
      visit(plane, square + (i * n_ + j) * tile_.ld, square + (j * n_ + i) * tile_.ld);
      plane += tile_.ld;
    }
  }

  void forward(const Picks& picks, T* measured) {
    const int ld = tile_.ld;
    T* values = profile_.replace(tile_, measured);
    if (mirrors_) {
      T* square = square_.reserve(outputs_ * ld);
      for_each_mirrored(values, square,
                        [&](T* line, T* own, T* mirror) { copy_run(line, ld, own), copy_run(line, ld, mirror); });
      values = square;
    }
    T* by_entry = by_entry_.reserve(picks.count + kLanes<T>);
    reduction_->consume_picked(picks, unstack_entries(values, ld, tile_.columns, outputs_, by_entry));
  }

  T* supply(const Picks& picks) {
    const int ld = tile_.ld;
    T *pull = tile_.plane(pull_), *square = mirrors_ ? square_.reserve(outputs_ * ld) : pull;
    T* by_entry = by_entry_.reserve(picks.count);
    reduction_->supply_picked(picks, by_entry);
    stack_entries(by_entry, outputs_, tile_.columns, outputs_, square, ld);
    if (mirrors_) {
      for_each_mirrored(pull, square, [&](T* line, T* own, T* mirror) {
        if (own == mirror) return copy_run(own, ld, line);
        map_planes(ld, line, [](Vec<T> a, Vec<T> b) { return a + b; }, own, mirror);
      });
    }
    tile_.trim(pull, 0);
    return pull;
  }

  void backward(Place at, const Picks& picks, T* measured) {
    T* pull = profile_.pull_back(tile_, measured, nullptr, supply(picks), call_.params_gradient, at);
    Totals<T>&of_x1 = call_.x1_gradient, &of_x2 = call_.x2_gradient();
    if (!of_x1 && !of_x2) return;
    const int64_t x_width = n_ * tile_.d, y_width = call_.m() * tile_.d, ld = tile_.ld;
    const Partials<T> to{of_x1 ? x1_sums_.reserve(x_width * ld) : nullptr,
                         of_x2 ? x2_sums_.zeroed(y_width * ld) : nullptr};
    measure_->differentiate(tile_, measured, pull, to);
    const auto add = [&](Totals<T>& gradient, const T* sums, int64_t width) {
      T* by_entry = by_entry_.reserve(width * ld + kLanes<T>);
      if (sums)
        add_by_entry(gradient, at, tile_.columns, width,
                     unstack_entries(sums, tile_.ld, tile_.columns, width, by_entry));
    };
    if (call_.one_set())
      map_planes(int(x_width * ld), to.rows, [](Vec<T> a, Vec<T> b) { return a + b; }, to.rows, to.columns);
    add(of_x1, to.rows, x_width);
    if (!call_.one_set()) add(of_x2, to.columns, y_width);
  }

  Operation<T>& call_;
  const double shift_;
  const int n_;
  const bool mirrors_;
  const int outputs_;  // of an entry
  StackedPoints<T> x1_, x2_;
  Tile<T> tile_;
  MeasurePointer<T> measure_;
  TermSum<T> profile_;
  std::unique_ptr<Reduction<T>> reduction_;
  Buffer<T> origin_, measured_, square_, by_entry_, pull_, x1_sums_, x2_sums_;
};

}  // namespace

bool choose_stack(const Call& call, double cycles_otherwise, Plan& plan) {
  const int64_t n = call.n(), m = call.m(), d = call.d(), lanes = call.lanes(), entries = call.batch.entries();
  const bool same_kernel = !call.params || call.params.elements() == 3 * call.term_count();
  if (!call.measure_traits.stacks || !call.reduction_traits.takes_picks || call.weights || !same_kernel) return false;
  // A point's gradient is a plain chain over its partners.
  if (d > kDepth || std::max(n, m) > (call.backward() ? kChain : kMaxSide)) return false;
  const int64_t pairs = stacked_pairs(call), numbers = (call.one_set() ? n : n + m) * d;
  const int64_t bytes = (numbers + pairs) * call.item_bytes * (call.backward() ? 2 : 1), grain = 2 * lanes;
  const double padding = double(round_up(entries, grain)) / entries;
  const double cycles = padding * (pairs * (d + 10.0) + 3.0 * numbers) / lanes;
  if (cycles >= cycles_otherwise || bytes * grain > kMostStackBytes) return false;
  plan.layout = Layout::kStacked;
  plan.depth = plan.width = int(std::clamp<int64_t>(kStackBytes / bytes / grain * grain, grain, kMaxSide));
  plan.height = int(pairs);
  plan.divisible = false;
  plan.entry_work = double(tile_work(pairs, d));
  plan.entry_cost = kWorkPerCycle * cycles * (call.backward() ? 3 : 1);
  if (call.backward()) plan.scratch = 4 * bytes * plan.width;
  return true;
}

template <class T>
std::unique_ptr<Walker> stacked_walker(Operation<T>& operation, Scheduler& scheduler, double shift) {
  return std::make_unique<StackedWalker<T>>(operation, scheduler, shift);
}

template std::unique_ptr<Walker> stacked_walker(Operation<float>&, Scheduler&, double);
template std::unique_ptr<Walker> stacked_walker(Operation<double>&, Scheduler&, double);

}  // namespace pairkit
