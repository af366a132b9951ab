// The tile walk, forward and backward: load points -> measure -> profile -> sink.
#include <atomic>
#include <numeric>

#include "pairs/drivers.h"
#include "pairs/measure.h"
#include "pairs/plan.h"

namespace pairkit {
namespace {

// Steps of this length visit each of `count` places once, and spread evenly from the start.
int64_t scattering_step(int64_t count) {
  int64_t step = int64_t(0.618 * double(count));
  while (std::gcd(step, count) != 1) ++step;
  return step;
}

// The rows of one tile.
struct Band {
  int64_t first = 0;
  int rows = 0;
};

// One shard's stages and scratch.
template <class T>
class Walker {
  using Needs = typename Measure<T>::Needs;

 public:
  Walker(const Call& call, const SinkKind<T>& kind, const SinkTraits& traits, const Plan& plan, Outputs<T>& outputs,
         Team& team)
      : call_(call),
        traits_(traits),
        plan_(plan),
        outputs_(outputs),
        team_(team),
        tile_(plan.layout, call.d()),
        measure_(make_measure<T>(call, plan.expand, traits.screen)),
        profile_(call.terms, traits.form),
        sink_(kind.make(call, outputs)),
        collector_(traits.transposed ? x2_gradient() : &outputs.x1, traits.transposed ? &outputs.x1 : x2_gradient(),
                   &outputs.weights) {
    tile_.triangle = plan.triangle;
  }

  void walk(const Span& span, Place at) {
    if (at.entry != entry_) load_entry(at.entry);
    for (int64_t c = span.column_begin; c < span.column_end; c += plan_.width) {
      const int64_t column_end = std::min(c + plan_.width, span.column_end);
      const int64_t row_end = plan_.triangle ? std::min(span.row_end, column_end) : span.row_end;
      if (span.row_begin >= row_end) continue;
      tile_.load_columns(columns_, c, int(column_end - c));
      sink_->begin_panel(tile_, at);
      const int64_t tiles = ceil_div(row_end - span.row_begin, plan_.height);
      const int64_t step = traits_.scatters ? scattering_step(tiles) : 1;
      const auto band = [&](int64_t index) {
        const int64_t first = span.row_begin + index * plan_.height;
        return Band{first, int(std::min<int64_t>(plan_.height, row_end - first))};
      };
      for (int64_t left = tiles, index = 0; left > 0; --left) {
        const Band now = band(index);
        index += step - (index + step < tiles ? 0 : tiles);
        const Band next = left > 1 ? band(index) : Band{};
        tile_.load_rows(rows_, now.first, now.rows);
        call_.backward() ? backward(at, next) : forward(next);
        unreported_ += tile_work(tile_.rows * tile_.columns, tile_.d);
        if (unreported_ > plan_.work_per_poll) team_.advance(std::exchange(unreported_, 0));
      }
      sink_->end_panel(tile_, at);
      collector_.end_panel(tile_, at);
    }
  }

 private:
  Totals<T>* x2_gradient() const { return call_.symmetric() ? &outputs_.x1 : &outputs_.x2; }

  void load_entry(int64_t entry) {
    entry_ = entry;
    rows_ = call_.batch.matrix(call_.in.x1, entry);
    columns_ = call_.batch.matrix(call_.x2(), entry);
    if (traits_.transposed) std::swap(rows_, columns_);
    if (profile_) profile_.load(call_.batch.matrix(call_.in.params, entry));
    if (!call_.in.weights) return;
    call_.batch.matrix(call_.in.weights, entry).read(0, 0, tile_.d, weights_.reserve(tile_.d));
    tile_.weights = weights_.data();
  }

  T* apply_profile(T* measured) {
    if (!profile_) return measured;
    profile_.apply(tile_.size(), measured, tile_.plane(kernel_));
    return kernel_.data();
  }

  // Requests the next tile's points, and what the sink will touch for it.
  void announce(Band next) {
    tile_.ahead.clear();
    if (next.rows == 0 || call_.n() * call_.m() < Ahead::kWorthwhile || tile_.layout != Layout::kAcross) return;
    const int64_t row_bytes = tile_.d * item_size(rows_.dtype);
    for (int r = 0; r < next.rows && rows_.column_stride == 1 && row_bytes >= 256; ++r) {
      tile_.ahead.add(rows_.at(next.first + r, 0), row_bytes);
    }
    sink_->announce(tile_, next.first, next.rows);
  }

  void forward(Band next) {
    // Without the expansion, only narrow tiles go straight to the result, and they prefetch for themselves.
    announce(plan_.expand ? next : Band{});
    const Lines<T> destination = profile_ ? Lines<T>{} : sink_->destination(tile_);
    if (destination.first && measure_->evaluate_into(tile_, destination)) return;
    if (!plan_.expand) announce(next);
    T* measured = tile_.plane(measured_);
    measure_->evaluate(tile_, measured);
    sink_->consume(tile_, apply_profile(measured));
  }

  // The tile's values for backward, or null if nothing needs them.
  T* measure_again() {
    T* measured = tile_.plane(measured_);
    const Needs needs = profile_ || sink_->needs_values() ? Needs::kEvaluation : measure_->needs();
    // The expanded gradient's guard can use them, but is not worth computing them for.
    if (needs == Needs::kNothing) return plan_.expand_gradient && sink_->recall(tile_, measured) ? measured : nullptr;
    if (needs == Needs::kEvaluation || !sink_->recall(tile_, measured)) measure_->evaluate(tile_, measured);
    return measured;
  }

  void backward(Place at, Band next) {
    T *measured = measure_again(), *pull = tile_.plane(pull_);
    T* kernel = sink_->needs_values() ? apply_profile(measured) : nullptr;
    sink_->supply(tile_, kernel, pull);
    tile_.trim(pull, T(0.5) * traits_.diagonal);
    if (profile_) {
      // A pair whose pull is 0 must add 0, so it is moved to where every term is finite.
      if (!profile_.decays() || tile_.layout != Layout::kAcross || tile_.has_wild_points()) {
        map_planes(
            tile_.size(), measured, [](Vec<T> weight, Vec<T> s) { return if_pulled<true>(weight, s); }, pull, measured);
      }
      const int64_t count = 3 * call_.terms.size();
      double* sums = outputs_.params ? params_sums_.reserve(count) : nullptr;
      profile_.chain(tile_.size(), measured, kernel, pull, tile_.plane(chained_), sums);
      if (sums) outputs_.params.add(at.shard, at.entry, 0, sums, count);
      pull = chained_.data();
    }
    if (!collector_.any()) return;
    announce(next);
    measure_->differentiate(tile_, measured, pull, collector_.begin_tile(tile_));
    collector_.end_tile(tile_, at);
  }

  const Call& call_;
  const SinkTraits& traits_;
  const Plan& plan_;
  Outputs<T>& outputs_;
  Team& team_;
  int64_t entry_ = -1, unreported_ = 0;
  Matrix rows_{}, columns_{};
  Tile<T> tile_;
  MeasurePointer<T> measure_;
  Profile<T> profile_;
  std::unique_ptr<Sink<T>> sink_;
  Collector<T> collector_;
  Buffer<T> weights_, measured_, kernel_, pull_, chained_;
  Buffer<double> params_sums_;
};

template <class T>
void open_outputs(const Call& call, const SinkTraits& traits, const Plan& plan, Outputs<T>& outputs) {
  const auto open = [&](auto& totals, const Array& array, bool once) {
    totals.open(array, call.batch, *outputs.team, plan.shards, once);
  };
  const bool rows_once = plan.one_panel && !call.symmetric(), columns_once = plan.whole_panels && !call.symmetric();
  const Operands& gradients = call.gradients;
  open(outputs.x1, gradients.x1, traits.transposed ? columns_once : rows_once);
  open(outputs.x2, gradients.x2, traits.transposed ? rows_once : columns_once);
  open(outputs.weights, gradients.weights, false);
  open(outputs.params, gradients.params, false);
  open(outputs.left, gradients.left, false);
  open(outputs.right, gradients.right, false);
  if (call.backward()) return;
  if (traits.output == SinkTraits::Output::kSummed) open(outputs.result, call.result, columns_once);
  if (traits.output == SinkTraits::Output::kScalar) open(outputs.scalar, call.result, false);
}

}  // namespace

template <class T>
void walk_all_pairs(const Call& call, Team& team) {
  const SinkKind<T> kind = find_sink<T>(call.sink);
  const SinkTraits traits = kind.describe(call);
  const Plan plan = make_plan<T>(call, traits, team.threads());
  Outputs<T> outputs;
  outputs.team = &team;
  open_outputs(call, traits, plan, outputs);
  // Sums need a fixed deal of the work to be reproducible. Otherwise threads take it as they come free.
  bool ordered = false;
  outputs.for_each([&](auto& totals) { ordered |= totals.is_ordered(); });

  const int shards = plan.shards;
  const int64_t entries = call.batch.entries();
  team.expect(plan.entry_work * entries);
  std::vector<std::unique_ptr<Walker<T>>> walkers(shards);
  const auto deal = [&](int64_t count, auto work) {
    std::atomic<int64_t> taken{0};
    team.run(shards, [&](int shard) {
      if (!walkers[shard]) walkers[shard] = std::make_unique<Walker<T>>(call, kind, traits, plan, outputs, team);
      for (int64_t round = 0;; ++round) {
        // Back and forth, which evens out the growing spans of a triangle.
        const int64_t turn = ordered ? round * shards + (round % 2 ? shards - 1 - shard : shard) : taken++;
        if (turn >= count) break;
        work(*walkers[shard], shard, count - 1 - turn);
      }
    });
  };
  const auto close_entry = [&](int64_t entry, int begin, int end) {
    if (ordered) outputs.for_each([&](auto& totals) { totals.close_entry(entry, begin, end); });
  };

  if (plan.by_entry) {
    const int64_t lot = std::max<int64_t>(entries / (32 * shards), 1);
    deal(ceil_div(entries, lot), [&](Walker<T>& walker, int shard, int64_t index) {
      for (int64_t entry = index * lot; entry < std::min((index + 1) * lot, entries); ++entry) {
        for (const Span& span : plan.spans) walker.walk(span, {shard, entry});
        close_entry(entry, shard, shard + 1);
      }
    });
  } else {
    for (int64_t entry = 0; entry < entries; ++entry) {
      deal(plan.spans.size(),
           [&](Walker<T>& walker, int shard, int64_t index) { walker.walk(plan.spans[index], {shard, entry}); });
      close_entry(entry, 0, shards);
    }
  }
  outputs.for_each([](auto& totals) { totals.close(); });
}

template void walk_all_pairs<float>(const Call&, Team&);
template void walk_all_pairs<double>(const Call&, Team&);

}  // namespace pairkit
