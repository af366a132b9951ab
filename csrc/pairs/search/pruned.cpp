// The pair set of a search: queries are the columns, and a finder meets only the rows that may be among their nearest.
// Spans are cut before the sets are thinned, and then stand for the same shares of what is left. A large set has
// spans of its own and is prepared by all the shards. Small ones come many to a span, whose shard prepares each.
#include <list>

#include "pairs/pairsets/tiled.h"
#include "pairs/search/finder.h"
#include "pairs/search/gathering.h"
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

// What a set costs however small it is, and each row that a query finds, in nanoseconds.
constexpr double kSetCost = 500, kFoundCost = 10;

template <class T>
class Pruned : public Tiled {
 public:
  // One set of queries with its rows.
  struct Part : Approach {
    int width = 0;              // of its panels
    bool merges = false;        // spans share its queries' rows
    Task<T>* shared = nullptr;  // if spans share it
  };

  Pruned(const Call& call, const Search& search) : search(search) {
    regions_ = call.pairs->regions(), set_count_ = std::ssize(call.pairs->sets());
    const Region whole{0, call.n(), 0, call.m()};
    for (const Region& region : regions_.empty() ? std::span(&whole, 1) : regions_) {
      if (region.rows() == 0) continue;
      Part& part = parts.emplace_back(Part{choose_approach(call, search, region.transposed())});
      cost_ += part.cost += kSetCost + kFoundCost * double(region.rows() * search.usual_k());
    }
  }

  void choose_tiles(const Call& call, Plan& plan) const override {
    // Any method may leave its work to the scan, which has these tiles.
    Tiled::choose_tiles(call, plan);
    plan.method = kMethodNames[int(std::ranges::max(parts, {}, &Part::cost).method)];
    // The least key of a tall tile shuts out nearly all its others.
    if (search.k == 1 && plan.layout == Layout::kAcross && call.d() <= kChain)
      plan.width = 2 * kStrip<T>, plan.height = 256;
    if (std::ranges::find(parts, Method::kTree, &Part::method) == parts.end()) return;
    plan.entry_work = plan.entry_cost = 0;
    for (const Part& part : parts) {
      const double n = double(part.window.columns()), m = double(part.window.rows());
      const bool descends = part.method == Method::kTree;
      const double work = n * (descends ? kDescentWork : m * double(tile_work(1, call.d())));
      plan.entry_work += work, plan.entry_cost += work + (descends && !part.uses_store ? 1000 * m : 0);
    }
  }

  void cut(const Call& call, const Claims& claims, Plan& plan) const override {
    shared_.clear();
    if (regions_.empty() && parts[0].method == Method::kScan) {
      Tiled::cut(call, claims, plan);
      parts[0].width = plan.width, parts[0].merges = !plan.columns_once;
      parts[0].shared = plan.by_entry ? nullptr : &shared_.emplace_back();
      return;
    }
    // Otherwise each shard would hold what it has prepared from the same large set.
    if (plan.shards > 1 && call.batch.shares(call.x2()) && call.m() * call.d() > 1 << 17) plan.by_entry = false;
    const int64_t shards = plan.by_entry ? 1 : plan.shards;
    std::vector<Span> large;
    Gathering gathering(cost_, shards);
    for (Part& part : parts) {
      const bool is_large = !plan.by_entry && part.cost * 4 * double(shards) > cost_ && !part.window.is_empty();
      part.shared = is_large ? &shared_.emplace_back() : nullptr;
      cut_part(call, is_large ? shards : 1, plan, part, is_large ? &large : nullptr);
      if (is_large) {
        gathering.end_span();
        continue;
      }
      if (gathering.starts_span(part.cost)) plan.spans.push_back({{0, call.m(), part.window.column_begin, 0}});
      plan.spans.back().column_end = part.window.column_end;
    }
    plan.spans.insert(plan.spans.begin(), large.begin(), large.end());
    plan.columns_once = std::ranges::none_of(parts, &Part::merges);
  }

  void prepare(const Call& call, const Plan& plan, int64_t entry) override {
    for (const Part& part : parts) {
      if (!part.shared) continue;
      prepare(call, part, entry, plan.shards, *part.shared);
      if (part.merges) part.shared->merged.assign(part.shared->queries->distinct.size(), {});
    }
  }
  void prepare(const Call& call, const Part& part, int64_t entry, int shards, Task<T>& task) const {
    prepare_task(call, search, part, ceil_div(part.window.columns(), part.width), entry, {call.team, shards}, task);
  }

  using Tiled::walker;
  std::unique_ptr<Walker> walker(Operation<T>& operation, Scheduler& scheduler) const override;

  const Search search;
  mutable std::vector<Part> parts;  // in order. cut() completes them.
  mutable std::atomic<int> rest{0};

 private:
  // Chooses its panels, and its spans if it has its own.
  void cut_part(const Call& call, int64_t shards, const Plan& plan, Part& part, std::vector<Span>* spans) const {
    const Region& window = part.window;
    const int64_t n = window.columns(), m = window.rows();
    const bool may_merge = shards > 1 && call.reduction_traits.output == ReductionTraits::Output::kMerged;
    int64_t width = part.method == Method::kTree   ? kDescentWidth
                    : part.method == Method::kScan ? plan.width
                                                   : kLeastTwoWidth;
    int64_t columns = round_up(ceil_div(n, shards == 1 ? 1 : 16 * shards), width), bands = 1;
    if (part.method == Method::kScan && may_merge && n < width * shards) bands = shards;
    if (part.method == Method::kScreen || part.method == Method::kStream) {
      const int64_t widest = part.method == Method::kScreen ? kScreenWidth : kStreamWidth;
      const int64_t query_bytes = call.d() + 3 * call.reduction_traits.column_bytes + 2048;
      const int64_t fitting = std::clamp<int64_t>((16 << 20) / plan.shards / query_bytes, kLanes<float>, widest);
      int64_t panels = ceil_div(n, fitting);
      // Each band warms up its own gates, and each panel reads all the rows.
      const bool splits = may_merge && n < 128 * shards;
      if (splits) bands = ceil_div((n < 64 ? 4 : 1) * shards, panels);
      if (!splits) panels = round_up(panels, shards);
      width = round_up(ceil_div(n, panels), kLanes<float>);
      columns = width * (shards == 1 ? panels : ceil_div(panels, 16 * shards));
    }
    const int64_t rows = ceil_div(m, bands);
    part.width = int(width), part.merges = rows < m;
    for (int64_t row = window.row_begin; spans && row < window.row_end; row += rows) {
      for (int64_t c = window.column_begin; c < window.column_end; c += columns) {
        spans->push_back({{row, std::min(row + rows, window.row_end), c, std::min(c + columns, window.column_end)}});
      }
    }
  }

  bool is_triangle(const Call&) const override { return false; }

  double cost_ = 0;
  mutable std::list<Task<T>> shared_;
};

template <class T>
class PrunedWalker : public Walker {
  using Part = typename Pruned<T>::Part;

 public:
  PrunedWalker(const Pruned<T>& pairs, const Operation<T>& call, Scheduler& scheduler)
      : Walker(scheduler), pairs_(pairs), call_(call), selection_(call, pairs.search) {}

  void walk(const Span& span, Place at, int64_t) override {
    const auto end_of = [](const Part& part) { return part.window.column_end; };
    auto part = std::ranges::upper_bound(pairs_.parts, span.column_begin, {}, end_of);
    for (; part != pairs_.parts.end() && part->window.column_begin < span.column_end; ++part)
      walk(span, *part, at.entry);
  }

 private:
  void walk(const Span& span, const Part& part, int64_t entry) {
    const Region& window = part.window;
    if (!part.shared && (own_.entry != entry || own_.window.column_begin != window.column_begin))
      pairs_.prepare(call_, part, entry, 1, own_);
    Task<T>& task = part.shared ? *part.shared : own_;
    const auto row = [&](int64_t place) {
      return share(place - window.row_begin, task.m(), task.rows->distinct.size());
    };
    const auto column = [&](int64_t place) {
      return share(place - window.column_begin, task.n(), task.queries->distinct.size());
    };
    const Region left{row(span.row_begin), row(span.row_end), column(span.column_begin), column(span.column_end)};
    search(task, left, task.method, task.method == part.method ? part.width : plan_.width, part.merges);
    if (part.merges && scheduler_.completes(entry, span.column_begin)) {
      selection_.write_merged(task, left.column_begin, left.column_end);
    }
  }

  // A tree's queries come in whole vectors.
  static int64_t share(int64_t place, int64_t whole, int64_t left) {
    place = std::clamp<int64_t>(place, 0, whole);
    return left == whole ? place : std::min(round_up(ceil_div(place * left, whole), kLeaf), left);
  }

  void search(Task<T>& task, const Region& region, Method method, int width, bool merges) {
    for (int64_t c = region.column_begin; c < region.column_end; c += width) {
      const Region panel{region.row_begin, region.row_end, c, std::min(c + width, region.column_end)};
      const bool rests = method != Method::kScan && pairs_.rest > 0 && pairs_.rest-- > 0;
      if (!rests) {
        Finder<T>& own = finder(method);
        selection_.begin(task, c, int(panel.columns()), own.offers(), merges);
        if (panel.rows() == 0 || own.find(task, panel, selection_)) {
          selection_.end();
          continue;
        }
        pairs_.rest = kRest;
      }
      search(task, panel, Method::kScan, plan_.width, merges);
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
        own = pairs_.search.harvest ? make_reach(call_, pairs_.search, *this) : make_descent(call_, *this);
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
