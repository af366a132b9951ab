// Chooses the k nearest rows for a panel of queries, or those within their radii, from whatever pairs a method offers.
//
// A method knows a pair's key only roughly. It may skip any pair whose key lies above the query's gate. Pairs that are
// too close to call are measured one by one, and ranked on that and their rows. So equal rows tie, and the answer does
// not depend on the method, or on how the work was cut. A key of NaN is never offered: `Answers` puts those rows last.
//
// It holds a query's candidates in one of three ways, which begin() chooses for each panel:
//   has_ladder_  a small k, from estimates or exact keys: the `Ladder` has the k least, and the list only close calls
//   keeps_all_   a radius that no k limits: the gates stay where they are, and the list is measured in batches
//   otherwise    the `Shortlist` has them all, and is pruned as it fills
#pragma once

#include "pairs/paired.h"
#include "pairs/search/answers.h"
#include "pairs/search/catches.h"
#include "pairs/search/ladder.h"

namespace pairkit {

enum class Offers {
  kEstimates,  // keys with the measure's rounding error
  kInOrder,    // exact keys, of rising rows. A tie with the k-th is then too late.
  kBounds,     // a lower and an upper bound
};

// What bounds have left undecided, on average for a query.
struct Backlog {
  double pairs;  // that it has measured, or would if it ended now
  double crowd;  // rows that no bound could tell from its likeliest
};

template <class T>
class Selection {
  using V = Vec<T>;

 public:
  Selection(const Operation<T>& call, const Search& search);
  ~Selection() { tally.measured += measured_; }

  // For the queries at `count` places. If `merges`, other spans have some of their rows.
  void begin(Task<T>& task, int64_t first, int count, Offers offers, bool merges);
  // Forgets what it was offered, but not the limits that followed from that.
  void restart();
  // Writes the answers, or merges them in the task.
  void end();
  void write_merged(Task<T>& task, int64_t first, int64_t end);

  // How many rows it takes to lower a gate, or 0 if the gates stay as they are.
  int64_t k() const { return keeps_all_ ? 0 : k_; }
  // Whether any one row that is met would do.
  bool wants_any_one() const { return k_ == 1 && !filters_; }
  // They are NaN past the last query, so that nothing passes there.
  const T* gates() const { return gates_; }

  // No pair whose key is above this can be as near as one whose key is `key`.
  template <class Key>
  PK_INLINE Key widened(Key key) const {
    return key * margin_ + floor_;
  }

  // For a finder that writes a query's line itself. Returns the query's radius.
  T close(int c) { return gates_[c] = std::numeric_limits<T>::quiet_NaN(), radii_[c]; }

  // Given that the keys of k rows are at most these, for the columns from `first` on.
  void narrow(int first, V keys) { store(gates_ + first, lesser(widened(keys), load(gates_ + first))); }

  // The columns from `first` on, as many as a vector has floats, that the row's mask and label let it serve.
  PK_INLINE unsigned admitted(int first, int64_t row) const {
    const Filter& filter = task_->filter;
    if (filter.is_masked(row)) return 0;
    if (filter.suits_any_label(row)) return ~0u;
    const int64_t label = filter.label(row);
    return lane_mask((load(labels_[0] + first) != int32_t(label)) | (load(labels_[1] + first) != int32_t(label >> 32)));
  }

  // One row's estimates or exact keys.
  PK_INLINE void offer(int first, V keys, int64_t row) {
    V gates = load(gates_ + first);
    Bits<V> passes = keys <= gates;
    unsigned listed = lane_mask(passes);
    if (!listed) return;
    if (!has_ladder_) return offer(first, listed, keys, keys, row);
    if (filters_) {
      if (!(listed &= admitted(first, row))) return;
      passes = lanes_of<V>(listed);
    }
    const auto fallen = ladder_.insert(first, {passes ? keys : splat(kInfinity<T>), Lane<Bits<V>>(row) | ~passes});
    gates = lesser(gate_behind(ladder_.rungs(first)[k_ - 1].keys), gates);
    store(gates_ + first, gates);
    if ((listed = lane_mask((fallen.keys <= gates) & (fallen.rows >= 0)))) spill(first, listed, fallen);
  }

  // One row's bounds, for the lanes that pass their gates. A lower bound of -inf says that nothing is known.
  template <class Bounds>
  PK_INLINE void offer(int first, unsigned lanes, Bounds lower, Bounds upper, int64_t row) {
    if (filters_) lanes &= admitted(first, row);
    upper = lower == -kInfinity<Lane<Bounds>> ? -lower : upper;
    for (; lanes; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      add(first + lane, lower[lane], upper[lane], row);
    }
  }

  // The same for one pair.
  PK_INLINE void offer_one(int c, T lower, T upper, int64_t row) {
    if (!filters_ || admitted(c, row) & 1) add(c, lower, upper, row);
  }

  // Of the first queries. A crowd counts only the rows that lie at least `apart` rows from the likeliest.
  Backlog backlog(int columns, int64_t apart);

 private:
  PK_INLINE void add(int c, T lower, T upper, int64_t row) {
    if (notes_uppers_ && upper < gates_[c]) {
      gates_[c] = std::min(gates_[c], gate_behind(lists_[c].note_upper(upper, k_)));
    }
    append(c, {lower, upper, row});
  }

  // In order, it is the number just below the k-th key, unless that is subnormal.
  template <class Key>
  PK_INLINE Key gate_behind(Key kth) const {
    if (offers_ != Offers::kInOrder) return widened(kth);
    return kth == T(0) ? kth - std::numeric_limits<T>::min() : kth * (1 - std::numeric_limits<T>::epsilon() / 2);
  }
  // What is above this is not among the nearest.
  T limit(int c) const { return offers_ == Offers::kInOrder ? widened(std::max(gates_[c], T(0))) : gates_[c]; }

  PK_INLINE void append(int c, typename Shortlist<T>::Candidate candidate) {
    Shortlist<T>& list = lists_[c];
    list.pending.emplace_back(candidate.lower, candidate.upper, candidate.row);
    if (std::ssize(list.pending) >= std::max(list.full_at, fullest_)) tidy(c);
  }
  void spill(int first, unsigned lanes, const typename Ladder<T>::Rung& fallen);
  void prune(int c);
  void tidy(int c);
  void measure_likeliest(int c);
  void settle(int c);
  void measure(int c, std::span<const typename Shortlist<T>::Candidate> candidates);
  unsigned clear_lanes(int first) const;
  bool write_unmeasured(int c, bool is_clear);
  void merge();
  void write(int64_t query, Shortlist<T>& found);
  void count_sure(int c);

  static constexpr int64_t kSpare = 16;
  // Within a radius, candidates are measured when they are so many.
  static constexpr int64_t kBatch = 256;
  // Pruning or sorting a panel of longer lists would keep Ctrl-C waiting.
  static constexpr int64_t kLongList = 1024;

  const Operation<T>& call_;
  const int64_t k_;
  Harvest* const harvest_;
  const T margin_, floor_;
  const int paired_width_;
  Paired<T> paired_;
  Answers<T> answers_;
  Catches<T> catches_;
  Buffer<T> scratch_;
  std::vector<Measured<T>> spare_;
  int64_t measured_ = 0;

  // Of the panel.
  Task<T>* task_ = nullptr;
  int64_t first_ = 0, measured_before_ = 0, fullest_ = 0;
  int64_t held_ = 0;  // pairs that it keeps all of, and has measured
  int count_ = 0;
  Offers offers_{};
  bool merges_ = false, has_ladder_ = false, filters_ = false, keeps_all_ = false, notes_uppers_ = false;
  Ladder<T> ladder_;
  std::vector<Shortlist<T>> lists_;
  T gates_[kMaxSide + 2 * kStrip<float>];
  T radii_[kMaxSide];
  int32_t labels_[2][kMaxSide + 2 * kStrip<float>];  // the low halves, and the high
};

}  // namespace pairkit
