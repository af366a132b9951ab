// The indices of the k rows of x2 nearest to each row of x1, nearest first. Without x2, a row is not
// its own neighbor. There is no backward.
//
// The tiles' values only screen the candidates, as their rounding depends on the tile. Those within rounding
// error of each other are measured again one by one, and ranked on that. So equal rows tie, and the result does
// not depend on how the work was cut.
#include <map>
#include <mutex>

#include "pairs/operation.h"
#include "pairs/paired.h"
#include "pairs/reductions/shortlist.h"

namespace pairkit {
namespace {

template <class T>
class Nearest : public Reduction<T> {
  using V = Vec<T>;
  static constexpr T kEpsilon = std::numeric_limits<T>::epsilon();
  // Pruning or sorting a panel of longer lists would keep Ctrl-C waiting.
  static constexpr int64_t kLongList = 1024;

  // What the spans have found so far for a panel of queries, when its candidates are split between them: a sorted list
  // for each query.
  using Merged = std::vector<std::vector<Candidate<T>>>;

 public:
  static constexpr bool kNeedsDistances = true;

  struct Record : ReductionRecord<T> {
    int64_t k;
    std::map<std::pair<int64_t, int64_t>, Merged> panels;  // by entry and first query
    std::mutex mutex;

    Record(const Fields& fields, Call& call) : k(fields.integer("k")) {
      require(!call.backward() && call.result.dtype == Dtype::kInt64, "neighbors are int64 and have no gradient");
      require(1 <= k && k <= call.m() - call.one_set(), "k is out of range");
      call.expect_result(call.n(), k);
      // Each span warms up its own limits, which only a long run of candidates repays.
      const bool splits = call.n() < 64 || call.m() > 1024 * (k + 8);
      // A few queries wait for memory, which is fastest when it is read in order.
      this->traits = {.output = splits ? ReductionTraits::Output::kMerged : ReductionTraits::Output::kPerQuery,
                      .transposed = true,
                      .uses_symmetry = false,
                      .scatters = call.n() >= kLanes<T>,
                      .screens = true,
                      .column_bytes = 2 * k * int64_t{sizeof(Candidate<T>)}};
    }
  };

  Nearest(Record& record, const Operation<T>& call)
      : record_(record),
        call_(call),
        k_(record.k),
        // Both values of both pairs may be off by 64 eps.
        margin_(T(1 + 320 * kEpsilon * call.measure->traits().error_gain)),
        // Values below the measure's floor tie, and squares lose their digits as they underflow.
        floor_(std::max(T(2 * call.measure->traits().floor), T(call.d()) * std::numeric_limits<T>::min())),
        paired_(call, *call.measure) {}

  void begin_panel(const Tile<T>& tile, Place at) override {
    paired_.load_entry(at.entry);
    if (int(lists_.size()) < tile.columns) lists_.resize(tile.columns);
    for (int c = 0; c < tile.columns; ++c) lists_[c].reset(k_);
    if (has_ladder()) ladder_.reset(tile.ld, int(k_));
    std::fill_n(limits_, tile.columns, kInfinity<T>);
    // Nothing that the padding holds is below this.
    std::fill(limits_ + tile.columns, limits_ + tile.ld, std::numeric_limits<T>::quiet_NaN());

    const std::lock_guard lock(record_.mutex);
    const auto earlier = record_.panels.find({at.entry, tile.first_column});
    for (int c = 0; c < tile.columns && earlier != record_.panels.end(); ++c) {
      const auto& best = earlier->second[c];
      if (int64_t(best.size()) == k_) limits_[c] = limit(std::ranges::max(best, {}, &Candidate<T>::screened).screened);
    }
  }

  void consume(const Tile<T>& tile, T* values) override {
    const int ld = tile.ld, size = tile.size();
    for (int r = 0; r < tile.rows && call_.one_set(); ++r) {
      if (0 <= tile.diagonal(r) && tile.diagonal(r) < tile.columns) values[r * ld + tile.diagonal(r)] = kInfinity<T>;
    }
    for (int c = 0; c < tile.columns; c += 2 * kLanes<T>) {
      // This passes over NaN, which matters only while the limit is inf.
      V first = splat(kInfinity<T>), second = first;
      for (int i = c; i < size; i += ld) {
        first = lesser(load(values + i), first);
        second = lesser(load(values + i + kLanes<T>), second);
      }
      if (lane_mask(first <= load(limits_ + c))) admit(tile, values, c);
      if (lane_mask(second <= load(limits_ + c + kLanes<T>))) admit(tile, values, c + kLanes<T>);
    }
  }

  void end_panel(const Tile<T>& tile, Place) override {
    for (int c = 0; c < tile.columns; ++c) prune(c);
  }

  // The order is total, so it does not matter which span comes first.
  void set_aside(const Tile<T>& tile, Place at) override {
    for (int c = 0; c < tile.columns; ++c) rank(tile.first_column + c, lists_[c]);
    const std::lock_guard lock(record_.mutex);
    Merged& merged = record_.panels[{at.entry, tile.first_column}];
    merged.resize(tile.columns);
    for (int c = 0; c < tile.columns; ++c) {
      auto& best = merged[c];
      const auto found = lists_[c].candidates();
      const auto middle = best.insert(best.end(), found.begin(), found.end());
      std::inplace_merge(best.begin(), middle, best.end());
      if (int64_t(best.size()) > k_) best.resize(k_);
    }
  }

  void complete(const Tile<T>& tile, Place at) override {
    std::unique_lock lock(record_.mutex);
    const auto merged = record_.panels.extract({at.entry, tile.first_column});
    lock.unlock();
    for (int c = 0; c < tile.columns; ++c) {
      const int64_t query = tile.first_column + c;
      if (!merged && !lists_[c].sort_if_distinct([&](T value) { return limit(value); })) rank(query, lists_[c]);
      write(at, query, merged ? merged.mapped()[c] : lists_[c].candidates());
    }
  }

 private:
  // No pair that screens above this can be nearer than one that screens at `value`.
  template <class Value>
  Value limit(Value value) const {
    return value * margin_ + floor_;
  }

  // Otherwise a limit falls only when its list is full.
  bool has_ladder() const { return k_ <= Ladder<T>::kMostRungs; }

  // Shortlists what passes in one vector of columns.
  void admit(const Tile<T>& tile, const T* values, int first) {
    V limits = load(limits_ + first);
    const unsigned real = (2u << (std::min(tile.columns - first, kLanes<T>) - 1)) - 1;
    // Noted without a branch, as hardly any could be predicted.
    int count = 0;
    for (int r = 0; r < tile.rows; ++r) {
      passed_[count] = r;
      count += (lane_mask(~(load(values + r * tile.ld + first) > limits)) & real) != 0;
    }
    const auto screened_at = [&](int r) { return lesser(load(values + r * tile.ld + first), splat(kInfinity<T>)); };
    if (has_ladder()) {
      for (const int r : std::span(passed_, count)) ladder_.insert(first, screened_at(r));
      limits = lesser(limit(ladder_.kth(first)), limits);
      store(limits_ + first, limits);
    }
    for (const int r : std::span(passed_, count)) {
      const V screened = screened_at(r);
      for (unsigned lanes = lane_mask(screened <= limits); lanes; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes), c = first + lane;
        if (call_.one_set() && tile.diagonal(r) == c) continue;
        lists_[c].add(screened[lane], tile.first_row + r);
        if (!lists_[c].is_full()) continue;
        prune(c);
        if (lists_[c].is_crowded()) rescore(tile.first_column + c, lists_[c]);
      }
    }
  }

  void prune(int c) {
    if (k_ > kLongList) call_.team.advance(0);
    if (!has_ladder()) limits_[c] = std::min(limits_[c], limit(lists_[c].bound(scratch_)));
    lists_[c].drop_above(limits_[c]);
  }

  // Cuts the list to the k that are truly nearest.
  void rescore(int64_t query, Shortlist<T>& list) {
    const size_t width = paired_width(call_);
    for (auto rest = list.candidates(); !rest.empty();) {
      const int count = int(std::min(rest.size(), width));
      const T* values = paired_.evaluate(count, [&](int c) { return Pair{query, rest[c].index}; });
      for (int c = 0; c < count; ++c) rest[c].exact = values[c];
      rest = rest.subspan(count);
    }
    list.keep_best();
  }

  void rank(int64_t query, Shortlist<T>& list) {
    rescore(query, list);
    list.sort();
  }

  void write(Place at, int64_t query, std::span<const Candidate<T>> best) const {
    require(int64_t(best.size()) == k_, "distances must not be negative");
    int64_t* line = call_.batch.matrix(call_.result, at.entry).template row<int64_t>(query);
    std::ranges::transform(best, line, &Candidate<T>::index);
  }

  Record& record_;
  const Call& call_;
  const int64_t k_;
  const T margin_, floor_;
  Paired<T> paired_;
  std::vector<Shortlist<T>> lists_;
  Ladder<T> ladder_;
  Buffer<T> scratch_;
  T limits_[kMaxSide];
  int passed_[kMaxSide + 1];
};

}  // namespace

PK_REDUCTION(nearest, Nearest, "all");

}  // namespace pairkit
