// For each set, k rows of which each is the farthest from those before it. A choice depends on the last, so the set is
// the unit of work: a span is a run of sets. Only a large set has all the shards, to build its tree or to scan its
// rows.
#include "pairs/search/gathering.h"
#include "pairs/search/spread.h"
#include "pairs/search/sweep.h"
#include "pairs/search/task.h"

namespace pairkit {
namespace {

template <class T>
class FarthestWalker;

class Farthest : public WalkedBy<Farthest, FarthestWalker> {
 public:
  Farthest(const Fields& fields, Call& call) : k_(fields.integer("k")), starts_(fields.tensor("starts")), call_(call) {
    for (const Region& set : call.pairs->sets()) sets_.push_back(set);
    if (sets_.empty()) sets_.push_back({0, call.n(), 0, call.n()});
    require(call.one_set() && call.measure_traits.norm == 2 && !call.weights, "it takes one set of Euclidean points");
    require(!call.backward() && call.result.dtype == Dtype::kInt64 && starts_.dtype == Dtype::kInt64,
            "the farthest points are int64 and have no gradient");
    require(call.n() <= kMostNumbered, "farthest_points takes fewer than 2**31 rows");
    call.include(starts_, std::ssize(sets_), 1);
    call.expect_result(std::ssize(sets_), k_);
    for (const Region& set : sets_) cost_ += cost_of(set);
  }

  void choose_tiles(const Call& call, Plan& plan) const override {
    plan.layout = Layout::kPaired, plan.method = has_tree() ? "tree" : "scan";
    plan.entry_work = plan.entry_cost = cost_;
    plan.divisible = sets_.size() > 1 || call.batch.entries() == 1 || !has_tree();
  }

  void cut(const Call&, const Claims&, Plan& plan) const override {
    Gathering gathering(cost_, plan.shards);
    for (int64_t set = 0; set < std::ssize(sets_); ++set) {
      if (gathering.starts_span(cost_of(sets_[set]))) plan.spans.push_back({{set, set, 0, 1}});
      plan.spans.back().row_end = set + 1;
    }
  }

  void prepare(const Call& call, const Plan& plan, int64_t entry) override {
    for (int64_t set = 0; set < std::ssize(sets_); ++set) {
      if (!is_shared(set, plan)) continue;
      const auto with = [&]<class T>(Spread<T> spread) { choose(entry, set, plan.shards, spread); };
      call.item_bytes == 4 ? with(Spread<float>()) : with(Spread<double>());
    }
  }

  bool is_shared(int64_t set, const Plan& plan) const {
    return !plan.by_entry && (has_tree() ? sets_.size() == 1 : cost_of(sets_[set]) * plan.shards > cost_);
  }

  template <class T>
  void choose(int64_t entry, int64_t number, int shards, Spread<T>& spread) const {
    const Region& set = sets_[number];
    int64_t* line = call_.batch.matrix(call_.result, entry).row<int64_t>(number);
    const std::span chosen(line, std::min(k_, set.rows()));
    std::fill(line + chosen.size(), line + k_, -1);
    if (chosen.empty()) return;
    chosen[0] = *call_.batch.matrix(starts_, entry).row<int64_t>(number);
    require(0 <= chosen[0] && chosen[0] < set.rows(), "start is out of range");
    if (has_tree()) {
      const Matrix points = call_.batch.matrix(call_.x1, entry).from(set.row_begin, 0);
      tally.in_leaves += spread.choose(points, set.rows(), call_.d(), {call_.team, shards}, chosen);
    } else {
      // The shards meet after each choice.
      const double repaid = double(set.rows()) * double(tile_work(1, call_.d())) / 4e4;
      Sweep<T>(static_cast<const Operation<T>&>(call_), entry, set, int(std::clamp<double>(repaid, 1, shards)))
          .choose(chosen);
    }
    for (int64_t& row : chosen) row += set.row_begin;
    call_.team.advance(int64_t(cost_of(set)));
  }

 private:
  // The width alone decides, as the two round differently, and a shorter sample must begin a longer one.
  bool has_tree() const { return call_.d() <= kWidestTree; }

  double cost_of(const Region& set) const {
    const double n = double(set.rows()), k = double(std::min(k_, set.rows()));
    return 4000 + (has_tree() ? 1000 * n + 10'000 * k : kPickedCost * n * k * double(tile_work(1, call_.d())));
  }

  const int64_t k_;
  const Array starts_;
  const Call& call_;
  std::vector<Region> sets_;
  double cost_ = 0;
};

template <class T>
class FarthestWalker : public Walker {
 public:
  FarthestWalker(const Farthest& pairs, Operation<T>&, Scheduler& scheduler) : Walker(scheduler), pairs_(pairs) {}

  void walk(const Span& span, Place at, int64_t) override {
    for (int64_t set = span.row_begin; set < span.row_end; ++set) {
      if (!pairs_.is_shared(set, plan_)) pairs_.choose(at.entry, set, 1, spread_);
    }
  }

 private:
  const Farthest& pairs_;
  Spread<T> spread_;
};

template <class T>
std::unique_ptr<ReductionRecord<T>> read_farthest(const Fields& fields, Call& call) {
  call.pairs = std::make_unique<Farthest>(fields, call);
  return std::make_unique<ReductionRecord<T>>();
}

}  // namespace

extern const bool reduction_farthest =
    Table<ReductionKind>::add({"farthest", {"all", "sets"}, true, {read_farthest<float>, read_farthest<double>}});

}  // namespace pairkit
