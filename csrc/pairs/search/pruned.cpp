// The pair set of a search: queries are the columns, and a finder meets only the rows that may be among their nearest.
// Spans are cut before the sets are thinned, and then stand for the same shares of what is left.
#include "pairs/pairsets/tiled.h"
#include "pairs/search/finder.h"
#include "pairs/search/search.h"

namespace pairkit {
namespace {

// Of a tree's panels. Their ladders stay in L1.
constexpr int kDescentWidth = 64;
constexpr int kLeastTwoWidth = 256;
// Of a screen's. Wider ones read the rows less often, and hold more candidates.
constexpr int kScreenWidth = 512;
// The panels that are scanned after another method has given up, as they would probably defeat it too.
constexpr int kRest = 31;

template <class T>
class Pruned : public Tiled {
 public:
  Pruned(const Call& call, const Search& search) : search(search), method(choose_method(call, search)) {}

  void choose_tiles(const Call& call, Plan& plan) const override {
    // Any method may leave its work to the scan, which has these tiles.
    Tiled::choose_tiles(call, plan);
    plan.method = kMethodNames[int(method)];
    // The least key of a tall tile shuts out nearly all its others.
    if (search.k == 1 && plan.layout == Layout::kAcross && call.d() <= kChain)
      plan.width = 2 * kStrip<T>, plan.height = 256;
    if (method == Method::kTree) {
      plan.entry_work = double(call.n()) * kDescentWork;
      plan.entry_cost = plan.entry_work + (search.store ? 0 : 1000.0 * double(call.m()));
    }
  }

  void cut(const Call& call, const Claims& claims, Plan& plan) const override {
    if (method == Method::kScan) return Tiled::cut(call, claims, plan);
    // Otherwise each shard would hold what it has prepared from the same large set.
    if (plan.shards > 1 && call.batch.shares(call.x2()) && call.m() * call.d() > 1 << 17) plan.by_entry = false;
    const int64_t n = call.n(), m = call.m(), shards = plan.by_entry ? 1 : plan.shards;
    int64_t width = method == Method::kTree ? kDescentWidth : kLeastTwoWidth;
    int64_t columns = round_up(ceil_div(n, shards == 1 ? 1 : 16 * shards), width), bands = 1;
    if (method == Method::kScreen || method == Method::kStream) {
      const int64_t widest = method == Method::kScreen ? kScreenWidth : kStreamWidth;
      const int64_t query_bytes = call.d() + 3 * call.reduction_traits.column_bytes + 2048;
      const int64_t fitting = std::clamp<int64_t>((16 << 20) / plan.shards / query_bytes, kLanes<float>, widest);
      int64_t panels = ceil_div(n, fitting);
      // Each band warms up its own gates, and each panel reads all the rows.
      const bool splits = call.reduction_traits.output == ReductionTraits::Output::kMerged && n < 128 * shards;
      if (splits) bands = shards == 1 ? 1 : ceil_div((n < 64 ? 4 : 1) * shards, panels);
      if (!splits) panels = round_up(panels, shards);
      width = round_up(ceil_div(n, panels), kLanes<float>);
      columns = width * (shards == 1 ? panels : ceil_div(panels, 16 * shards));
    }
    for (int64_t row = 0, rows = ceil_div(m, bands); row < m; row += rows) {
      for (int64_t c = 0; c < n; c += columns) {
        plan.spans.push_back(
            {{row, std::min(row + rows, m), c, std::min(c + columns, n)}, 0, Span::kAnyShard, int(width)});
      }
    }
    plan.columns_once = plan.spans[0].rows() == m;
  }

  void prepare(const Call& call, const Plan& plan, int64_t entry) override {
    prepare(call, plan, entry, plan.shards, shared);
    if (!plan.columns_once) shared.merged.assign(shared.queries->distinct.size(), {});
  }
  void prepare(const Call& call, const Plan& plan, int64_t entry, int shards, Task<T>& task) const {
    prepare_task(call, search, method, ceil_div(call.n(), plan.spans[0].width), entry, {call.team, shards}, task);
  }

  using Tiled::walker;
  std::unique_ptr<Walker> walker(Operation<T>& operation, Scheduler& scheduler) const override;

  const Search search;
  const Method method;
  mutable Task<T> shared;
  mutable std::atomic<int> rest{0};

 private:
  bool is_triangle(const Call&) const override { return false; }
};

template <class T>
class PrunedWalker : public Walker {
 public:
  PrunedWalker(const Pruned<T>& pairs, const Operation<T>& call, Scheduler& scheduler)
      : Walker(scheduler), pairs_(pairs), call_(call), selection_(call, pairs.search.k, pairs.search.limits) {}

  void walk(const Span& span, Place at, int64_t) override {
    if (plan_.by_entry && own_.entry != at.entry) pairs_.prepare(call_, plan_, at.entry, 1, own_);
    Task<T>& task = plan_.by_entry ? own_ : pairs_.shared;
    const int64_t n = task.queries->distinct.size(), m = task.rows->distinct.size();
    const Region left{share(span.row_begin, call_.m(), m), share(span.row_end, call_.m(), m),
                      share(span.column_begin, call_.n(), n), share(span.column_end, call_.n(), n)};
    search(task, left, task.method, task.method == pairs_.method ? span.width : plan_.width);
    if (!plan_.columns_once && scheduler_.completes(at.entry, span.column_begin)) {
      selection_.write_merged(task, left.column_begin, left.column_end);
    }
  }

 private:
  // A tree's queries come in whole vectors.
  static int64_t share(int64_t place, int64_t whole, int64_t left) {
    return left == whole ? place : std::min(round_up(ceil_div(place * left, whole), kLeaf), left);
  }

  void search(Task<T>& task, const Region& region, Method method, int width) {
    for (int64_t c = region.column_begin; c < region.column_end && region.rows() > 0; c += width) {
      const Region panel{region.row_begin, region.row_end, c, std::min(c + width, region.column_end)};
      const bool rests = method != Method::kScan && pairs_.rest > 0 && pairs_.rest-- > 0;
      if (!rests) {
        Finder<T>& own = finder(method);
        selection_.begin(task, c, int(panel.columns()), own.offers(), !plan_.columns_once);
        if (own.find(task, panel, selection_)) {
          selection_.end();
          continue;
        }
        pairs_.rest = kRest;
      }
      search(task, panel, Method::kScan, plan_.width);
    }
  }

  Finder<T>& finder(Method method) {
    FinderPointer<T>& own = finders_[int(method)];
    if (own) return *own;
    switch (method) {
      case Method::kScan:
        own = make_scan(call_, plan_, *this);
        break;
      case Method::kScreen:
        own = make_screen(call_, *this, !forced_method);
        break;
      case Method::kTree:
        own = make_descent(call_, *this);
        break;
      case Method::kStream:
        own = make_stream(call_, *this, !forced_method);
        break;
      case Method::kLeastTwo:
        own = make_least_two(call_, *this, !forced_method);
        break;
    }
    return *own;
  }

  const Pruned<T>& pairs_;
  const Operation<T>& call_;
  Task<T> own_;
  Selection<T> selection_;
  FinderPointer<T> finders_[std::size(kMethodNames)];
};

template <class T>
std::unique_ptr<Walker> Pruned<T>::walker(Operation<T>& operation, Scheduler& scheduler) const {
  return std::make_unique<PrunedWalker<T>>(*this, operation, scheduler);
}

}  // namespace

template <class T>
std::unique_ptr<PairSet> make_pruned(const Call& call, const Search& search) {
  return std::make_unique<Pruned<T>>(call, search);
}

template std::unique_ptr<PairSet> make_pruned<float>(const Call&, const Search&);
template std::unique_ptr<PairSet> make_pruned<double>(const Call&, const Search&);

}  // namespace pairkit
