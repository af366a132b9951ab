#include "pairs/scheduler.h"

#include <atomic>

#include "pairs/pairsets/pairset.h"

namespace pairkit {
namespace {

// Deals pieces of work to the shards of one round: as they come free, unless the plan is ordered.
class Dealer {
 public:
  Dealer(const Plan& plan, int64_t count) : plan_(plan), count_(count) {}

  // Calls work(i) for each of the shard's pieces.
  template <class Work>
  void deal(int shard, Work work) {
    for (int64_t lap = 0, shards = plan_.shards;; ++lap) {
      // Back and forth, and from the end, which evens out the growing spans of a triangle.
      const int64_t turn = plan_.ordered ? lap * shards + (lap % 2 ? shards - 1 - shard : shard) : taken_++;
      if (turn >= count_) break;
      work(count_ - 1 - turn);
    }
  }

 private:
  const Plan& plan_;
  const int64_t count_;
  std::atomic<int64_t> taken_{0};
};

}  // namespace

Walker::Walker(Scheduler& scheduler) : scheduler_(scheduler), plan_(scheduler.plan), team_(scheduler.call.team) {}

Scheduler::Scheduler(const Call& call, const Plan& plan, MakeWalker make_walker)
    : call(call), plan(plan), make_walker_(std::move(make_walker)), walkers_(plan.shards) {
  for (size_t i = 0; i < call.sums.size(); ++i) {
    call.sums[i]->open(call, plan, plan.keeping[i]);
    if (plan.keeping[i] != Keeping::kWritten) kept_.push_back(call.sums[i]);
  }
}

void Scheduler::run() {
  const int64_t entries = call.batch.entries();
  call.team.expect(plan.entry_work * entries);
  for (const auto& walker : walkers_) {
    if (walker) walker->forget();
  }
  if (plan.by_entry) return share_batch();
  for (int64_t entry = 0; entry < entries; entry += plan.depth) share_entry(entry);
}

bool Scheduler::completes(int64_t entry, int64_t first_column) {
  if (plan.columns_once) return true;
  const auto meets = [&](const Span& span) {
    return span.column_begin <= first_column && first_column < span.column_end;
  };
  const int64_t expected = std::ranges::count_if(plan.spans, meets);
  const std::lock_guard lock(mutex_);
  return ++visits_[{entry, first_column}] == expected;
}

Walker& Scheduler::walker(int shard) {
  if (!walkers_[shard]) walkers_[shard] = make_walker_(*this);
  return *walkers_[shard];
}

void Scheduler::begin_sums(Place at, bool whole) const {
  for (Sum* sum : kept_) {
    if (plan.keeps_whole(*sum) == whole) sum->begin(at);
  }
}

void Scheduler::end_sums(Place at, bool whole) const {
  for (Sum* sum : kept_) {
    if (plan.keeps_whole(*sum) == whole) sum->end(at);
  }
}

// Runs work(round, shard) between a round that begins the sums that the shards have in common, and one that ends them.
template <class Work>
void Scheduler::run_rounds(int64_t entry, int64_t rounds, Work work) {
  const bool is_first = entry == 0, is_last = plan.by_entry || entry + plan.depth >= call.batch.entries();
  const int margin = kept_.empty() ? 0 : 1;
  const auto task = [&](int64_t step, int shard) {
    const int64_t round = step - margin;
    if (round < 0) {
      if (is_first) begin_sums({shard, 0}, true);
      if (!plan.by_entry) begin_sums({shard, entry}, false);
    } else if (round < rounds) {
      work(round, shard);
    } else {
      if (!plan.by_entry) end_sums({shard, entry}, false);
      if (is_last) end_sums({shard, 0}, true);
    }
  };
  call.team.run_rounds(rounds + 2 * margin, plan.shards, std::cref(task));
}

// Each owned dimension is cut into a block for each shard. A shard keeps its block of the first, and the rounds take
// it through every choice of the others. If there is none, the entries are dealt in lots.
void Scheduler::share_batch() {
  const int64_t entries = call.batch.entries();
  int64_t rounds = 1;
  for (size_t i = 1; i < plan.owned_dims.size(); ++i) rounds *= plan.shards;
  Dealer lots(plan, ceil_div(entries, plan.lot));
  run_rounds(0, rounds, [&](int64_t round, int shard) {
    if (!plan.owned_dims.empty()) return walk_block(shard, round, call.batch.dims() - 1, 0);
    lots.deal(shard,
              [&](int64_t lot) { walk_entries(shard, lot * plan.lot, std::min((lot + 1) * plan.lot, entries)); });
  });
}

void Scheduler::share_entry(int64_t entry) {
  const int64_t entries = std::min(plan.depth, call.batch.entries() - entry);
  call.pairs->prepare(call, plan, entry);
  Dealer spans(plan, plan.spans.size());
  run_rounds(entry, plan.spans.empty() ? 0 : plan.spans.back().round + 1, [&](int64_t round, int shard) {
    const auto walk = [&](const Span& span) { walker(shard).walk(span, {shard, entry}, entries); };
    if (plan.spans[0].shard == Span::kAnyShard) return spans.deal(shard, [&](int64_t i) { walk(plan.spans[i]); });
    const auto first = std::ranges::lower_bound(plan.spans, round, {}, &Span::round);
    for (auto span = first; span != plan.spans.end() && span->round == round; ++span) {
      if (span->shard == shard) walk(*span);
    }
  });
}

// `outer` numbers the entry in the dimensions outside `dim`.
void Scheduler::walk_block(int shard, int64_t round, int dim, int64_t outer) {
  const int64_t size = call.batch.size(dim);
  int64_t begin = 0, end = size, shifts = round * plan.shards;
  for (const int owned : plan.owned_dims) {
    const int64_t block = (shard + shifts) % plan.shards;
    if (owned == dim) begin = size * block / plan.shards, end = size * (block + 1) / plan.shards;
    shifts /= plan.shards;
  }
  if (dim > std::ranges::min(plan.owned_dims)) {
    for (int64_t i = begin; i < end; ++i) walk_block(shard, round, dim - 1, outer * size + i);
    return;
  }
  int64_t inner = 1;
  for (int i = 0; i < dim; ++i) inner *= call.batch.size(i);
  walk_entries(shard, (outer * size + begin) * inner, (outer * size + end) * inner);
}

void Scheduler::walk_entries(int shard, int64_t begin, int64_t end) {
  Walker& own = walker(shard);
  for (Place at{shard, begin}; at.entry < end; at.entry += plan.depth) {
    begin_sums(at, false);
    for (const Span& span : plan.spans) own.walk(span, at, std::min(plan.depth, end - at.entry));
    end_sums(at, false);
  }
}

}  // namespace pairkit
