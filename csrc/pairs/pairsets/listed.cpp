// Each row of x1 against the rows of x2 that its line of the indices names. A span holds those of its rows' pairs
// whose index is among its columns.
#include "pairs/operation.h"
#include "pairs/paired.h"
#include "pairs/rounds.h"

namespace pairkit {
namespace {

template <class T>
class ListedWalker;

class Listed : public WalkedBy<Listed, ListedWalker> {
 public:
  static constexpr Takes kTakes{.profile = false, .picks = true};

  Listed(const Fields& fields, Call& call) : indices(fields.tensor("indices")) {
    require(indices.dims >= 2 && indices.dtype == Dtype::kInt64, "indices must be a matrix of int64");
    call.include(indices, call.n(), indices.size(-1));
  }

  int64_t partners(const Call&) const override { return indices.size(-1); }

  void choose_tiles(const Call& call, Plan& plan) const override {
    plan.layout = Layout::kPaired;
    plan.width = paired_width(call);
    plan.entry_work = double(tile_work(call.n() * partners(call), call.d()));
    plan.entry_cost = kPickedCost * plan.entry_work;
    if (!call.backward()) return;
    plan.scratch = 4 * plan.width * call.d() * call.item_bytes;
    // Each round reads all the indices again, which narrow pairs notice. They leave room for larger copies.
    if (call.d() < call.lanes()) plan.small_sum = call.one_set() ? 3 << 20 : 3 << 19;
    // Clearing the gradient of x2 may take longer than its few pairs do.
    for (const Sum* sum : call.sums) plan.entry_cost += double(sum->out.elements()) / call.batch.entries();
    // Entries that differ only in their queries are one longer list, so that a large x2 has owners however little work
    // each of them is.
    const bool large = call.x2().elements() * call.item_bytes > plan.small_sum;
    const bool same_weights = !call.weights || call.weights.elements() == call.d();
    if (large && same_weights && call.batch.shares(call.x2()) && !call.batch.shares(call.x1))
      plan.depth = call.batch.entries();
  }

  void cut(const Call& call, const Claims& claims, Plan& plan) const override {
    const Region whole{0, call.n() * plan.depth, 0, call.m()};
    plan.lot = round_up(ceil_div(call.batch.entries(), plan.shards), plan.depth);
    if (plan.by_entry) return plan.spans.push_back({whole});
    if (claims.together) return cut_in_tournament({&whole, 1}, 1, plan);
    if (claims.rows || claims.columns) return cut_in_blocks({&whole, 1}, claims.rows, claims.columns, {1, 1}, plan);
    if (call.backward()) {
      // Each shard clears and merges copies of its own, which must not outweigh its share of the pairs.
      const int64_t repaid =
          2 * tile_work(whole.rows() * partners(call), call.d()) / ((whole.rows() + call.m()) * call.d());
      plan.shards = int(std::clamp<int64_t>(repaid, 1, plan.shards));
    }
    const bool by_rows = deals_evenly(whole.rows(), plan.shards);
    cut_in_blocks({&whole, 1}, by_rows, !by_rows, {1, 1}, plan);
  }

  const Array indices;  // (n, k)
};

template <class T>
class ListedWalker : public Walker {
 public:
  ListedWalker(const Listed& pairs, Operation<T>& call, Scheduler& scheduler)
      : Walker(scheduler),
        call_(call),
        indices_(pairs.indices),
        paired_(call, *call.measure),
        reduction_(call.reduction->start(call)) {}

  // Its rows run on through the entries.
  void walk(const Span& span, Place at, int64_t) override {
    const int64_t n = call_.n();
    for (int64_t entry = span.row_begin / n; entry * n < span.row_end; ++entry) {
      const int64_t begin = std::max<int64_t>(span.row_begin - entry * n, 0),
                    end = std::min(span.row_end - entry * n, n);
      walk_entry({begin, end, span.column_begin, span.column_end}, {at.shard, at.entry + entry});
    }
  }

 private:
  void walk_entry(const Region& span, Place at) {
    const int64_t k = indices_.size(-1), m = call_.m(), width = plan_.width;
    const Matrix indices = call_.batch.matrix(indices_, at.entry);
    const uint64_t first_column = span.column_begin, columns = span.columns();
    paired_.load_entry(at.entry);
    int count = 0;
    for (int64_t i = span.row_begin; i < span.row_end; ++i) {
      const int64_t *line = indices.row<int64_t>(i), number = (at.entry * call_.n() + i) * k;
      for (int64_t rank = 0; rank < k; ++rank) {
        const int64_t j = line[rank * indices.column_stride];
        require(0 <= j && j < m, "an index is out of range");
        // Noted without a branch, as hardly any could be predicted.
        pairs_[count] = {i, j}, numbers_[count] = number + rank;
        count += j - first_column < columns;
        if (count == width) compute(at, std::exchange(count, 0));
      }
      // A span may go a long way without a pair.
      if ((passed_ += k) > kWorkPerPoll) passed_ = 0, team_.advance(0);
    }
    if (count > 0) compute(at, count);
  }

  __attribute__((noinline)) void compute(Place at, int count) {
    const T* values = paired_.evaluate(count, [&](int c) { return pairs_[c]; });
    const Picks picks{numbers_[0], count, numbers_[count - 1] - numbers_[0] < count ? nullptr : numbers_};
    call_.backward() ? backward(at, picks) : reduction_->consume_picked(picks, values);
    report(tile_work(count, call_.d()));
  }

  void backward(Place at, const Picks& picks) {
    const int64_t d = call_.d(), size = picks.count * d + kLanes<T>;
    T pull[kMostPaired];
    reduction_->supply_picked(picks, pull);
    Totals<T>&x1 = call_.x1_gradient, &x2 = call_.x2_gradient(), &weights = call_.weights_gradient;
    const Partials<T> to{x1 ? rows_.reserve(size) : nullptr, x2 ? columns_.zeroed(size) : nullptr,
                         weights ? weights_.zeroed(d + kLanes<T>) : nullptr};
    paired_.differentiate(pull, to);
    // With one partner each, the rows of x1 follow each other.
    const bool is_one_run = indices_.size(-1) == 1 && !picks.numbers;
    if (to.rows && is_one_run) x1.add(at, pairs_[0].i * d, to.rows, picks.count * d);
    for (int c = 0; c < picks.count; ++c) {
      if (to.rows && !is_one_run) x1.add(at, pairs_[c].i * d, to.rows + c * d, d);
      if (to.columns) x2.add(at, pairs_[c].j * d, to.columns + c * d, d);
    }
    if (to.weights) weights.add(at, 0, to.weights, d);
  }

  Operation<T>& call_;
  const Array& indices_;
  Paired<T> paired_;
  std::unique_ptr<Reduction<T>> reduction_;
  Pair pairs_[kMostPaired];
  int64_t numbers_[kMostPaired], passed_ = 0;
  Buffer<T> rows_, columns_, weights_;
};

}  // namespace

PK_PAIR_SET(listed, Listed);

}  // namespace pairkit
