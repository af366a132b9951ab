// A pair set says which pairs (i, j) there are. It cuts them into spans for the scheduler, and walks those.
#pragma once

#include <span>

#include "pairs/scheduler.h"
#include "pairs/table.h"

namespace pairkit {

template <class T>
struct Operation;

class PairSet {
 public:
  // A subclass declares these as `kTakes`.
  struct Takes {
    bool one_set = true, two_sets = true, weights = true, profile = true;
    // It picks pairs one by one, for Layout::kPaired and Reduction::consume_picked().
    bool picks = false;
  };

  virtual ~PairSet() = default;

  // How many points a row of x1 meets, at most.
  virtual int64_t partners(const Call& call) const { return call.m(); }
  // Whether a point of one set is paired with itself.
  virtual bool has_diagonal() const { return true; }
  // If the pairs lie within rectangles that share no row and no column: those, in order, with x1 as the rows.
  const std::vector<Region>& regions() const { return regions_; }
  // If the points are cut into sets: the regions of those, which may be empty. One more holds the rows in no set.
  std::span<const Region> sets() const { return std::span(regions_).first(set_count_); }

  // Each fills its part of the plan. cut() may also lower the number of shards, and choose another lot.
  virtual void choose_tiles(const Call& call, Plan& plan) const = 0;
  virtual void cut(const Call& call, const Claims& claims, Plan& plan) const = 0;

  // Runs before the shards share an entry, and may use them all.
  virtual void prepare(const Call&, const Plan&, int64_t /*entry*/) {}

  virtual std::unique_ptr<Walker> walker(Operation<float>& operation, Scheduler& scheduler) const = 0;
  virtual std::unique_ptr<Walker> walker(Operation<double>& operation, Scheduler& scheduler) const = 0;

 protected:
  std::vector<Region> regions_;
  int64_t set_count_ = 0;
};

// A pair set whose walker is a W<T>, made from the subclass P, the operation and the scheduler.
template <class P, template <class> class W>
class WalkedBy : public PairSet {
  std::unique_ptr<Walker> walker(Operation<float>& operation, Scheduler& scheduler) const override {
    return std::make_unique<W<float>>(static_cast<const P&>(*this), operation, scheduler);
  }
  std::unique_ptr<Walker> walker(Operation<double>& operation, Scheduler& scheduler) const override {
    return std::make_unique<W<double>>(static_cast<const P&>(*this), operation, scheduler);
  }
};

struct PairSetKind {
  static constexpr const char* kFamily = "pair set";

  std::string_view name;
  PairSet::Takes takes;
  std::unique_ptr<PairSet> (*read)(const Fields&, Call&);
};

template <class P>
std::unique_ptr<PairSet> read_pair_set(const Fields& fields, Call& call) {
  return std::make_unique<P>(fields, call);
}

// Lists a class that is made from Python's record and the call.
#define PK_PAIR_SET(name, P) \
  extern const bool pair_set_##name = Table<PairSetKind>::add({#name, P::kTakes, read_pair_set<P>})

}  // namespace pairkit
