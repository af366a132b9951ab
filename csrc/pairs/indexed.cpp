// Row i of x1 against the rows of x2 that line i of `right` names.
#include "pairs/drivers.h"
#include "pairs/paired.h"
#include "pairs/plan.h"

namespace pairkit {
namespace {

// One shard's scratch.
template <class T>
class IndexedWalker {
 public:
  IndexedWalker(const Call& call, Outputs<T>& outputs, Team& team)
      : call_(call), outputs_(outputs), team_(team), paired_(call), pairs_(Paired<T>::width(call.d())) {}

  // Pairs [begin, end) of an entry, counted line by line.
  void walk(Place at, int64_t begin, int64_t end) {
    const int64_t k = call_.in.right.size(-1);
    const Matrix indices = call_.batch.matrix(call_.in.right, at.entry);
    paired_.load_entry(at.entry);
    for (int64_t first = begin; first < end; first += pairs_.size()) {
      const int count = int(std::min<int64_t>(pairs_.size(), end - first));
      for (int64_t c = 0, i = first / k, rank = first % k; c < count; ++c) {
        pairs_[c] = {i, *reinterpret_cast<const int64_t*>(indices.at(i, rank))};
        require(0 <= pairs_[c].j && pairs_[c].j < call_.m(), "an index is out of range");
        if (++rank == k) rank = 0, ++i;
      }
      const T* values = paired_.evaluate(count, [&](int c) { return pairs_[c]; });
      if (call_.backward()) {
        backward(at, first, count);
      } else {
        call_.batch.matrix(call_.result, at.entry).write(first / k, first % k, count, values);
      }
      unreported_ += tile_work(count, call_.d());
      if (unreported_ > kWorkPerPoll) team_.advance(std::exchange(unreported_, 0));
    }
  }

 private:
  void backward(Place at, int64_t first, int count) {
    const int64_t k = call_.in.right.size(-1), d = call_.d(), size = count * d + kLanes<T>;
    const Matrix upstream = call_.batch.matrix(call_.upstream, at.entry);
    T* pull = pull_.reserve(count);
    for (int c = 0; c < count; ++c) upstream.read(pairs_[c].i, first + c - pairs_[c].i * k, 1, pull + c);
    Totals<T>& x2 = call_.symmetric() ? outputs_.x1 : outputs_.x2;
    const Partials<T> to{outputs_.x1 ? rows_.reserve(size) : nullptr, x2 ? columns_.zeroed(size) : nullptr,
                         outputs_.weights ? weights_.zeroed(d + kLanes<T>) : nullptr};
    paired_.differentiate(pull, to);
    for (int c = 0; c < count; ++c) {
      if (to.rows) outputs_.x1.add(at.shard, at.entry, pairs_[c].i * d, to.rows + c * d, d);
      if (to.columns) x2.add(at.shard, at.entry, pairs_[c].j * d, to.columns + c * d, d);
    }
    if (to.weights) outputs_.weights.add(at.shard, at.entry, 0, to.weights, d);
  }

  const Call& call_;
  Outputs<T>& outputs_;
  Team& team_;
  Paired<T> paired_;
  std::vector<Pair> pairs_;
  Buffer<T> pull_, rows_, columns_, weights_;
  int64_t unreported_ = 0;
};

}  // namespace

template <class T>
void walk_indexed(const Call& call, Team& team) {
  require(call.in.right && call.in.right.dtype == Dtype::kInt64, "indices must be int64");
  const int64_t k = call.in.right.size(-1), pairs = call.n() * k, entries = call.batch.entries();
  Call::expect(call.in.right, call.n(), k);
  call.expect_result(call.n(), k);
  // A pair that reuses neither of its points costs several times a tiled one.
  const double entry_work = 4.0 * tile_work(pairs, call.d());
  int shards = entry_work * entries < kSerialWork ? 1 : team.threads();
  const bool by_entry = entries % shards == 0 || entries >= 4 * shards || entry_work < kSerialWork / 4;
  // Each shard clears and merges a whole gradient of its own, which must not outweigh its share of the pairs.
  if (call.backward() && !by_entry) shards = int(std::clamp<int64_t>(2 * pairs / (call.n() + call.m()), 1, shards));
  team.expect(entry_work * entries / 4);

  Outputs<T> outputs;
  outputs.x1.open(call.gradients.x1, call.batch, team, shards, false);
  outputs.x2.open(call.gradients.x2, call.batch, team, shards, false);
  outputs.weights.open(call.gradients.weights, call.batch, team, shards, false);
  const auto close_entry = [&](int64_t entry, int begin, int end) {
    outputs.for_each([&](auto& totals) { totals.close_entry(entry, begin, end); });
  };
  if (by_entry) {
    team.run(shards, [&](int shard) {
      IndexedWalker<T> walker(call, outputs, team);
      for (int64_t entry = entries * shard / shards; entry < entries * (shard + 1) / shards; ++entry) {
        walker.walk({shard, entry}, 0, pairs);
        close_entry(entry, shard, shard + 1);
      }
    });
  }
  for (int64_t entry = 0; entry < entries && !by_entry; ++entry) {
    team.run(shards, [&](int shard) {
      IndexedWalker<T>(call, outputs, team).walk({shard, entry}, pairs * shard / shards, pairs * (shard + 1) / shards);
    });
    close_entry(entry, 0, shards);
  }
  outputs.for_each([](auto& totals) { totals.close(); });
}

template void walk_indexed<float>(const Call&, Team&);
template void walk_indexed<double>(const Call&, Team&);

}  // namespace pairkit
