// Carries out a plan, for any pair set: hands spans to shards, round by round, and begins and ends the sums.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "pairs/plan.h"

namespace pairkit {

class Scheduler;

// One shard's way through a pair set. It keeps the shard's stages and scratch.
class Walker {
 public:
  virtual ~Walker() = default;

  // The span's pairs in a run of batch entries, which is no longer than the plan's depth.
  virtual void walk(const Span& span, Place at, int64_t entries) = 0;

  // The call runs again, on other memory.
  virtual void forget() {}

  // Counts work towards the progress bar, and throws if the call is to stop.
  void report(int64_t work) {
    unreported_ += work;
    if (unreported_ > plan_.work_per_poll) team_.advance(std::exchange(unreported_, 0));
  }

 protected:
  explicit Walker(Scheduler& scheduler);

  Scheduler& scheduler_;
  const Plan& plan_;
  Team& team_;

 private:
  int64_t unreported_ = 0;
};

class Scheduler {
 public:
  using MakeWalker = std::function<std::unique_ptr<Walker>(Scheduler&)>;

  Scheduler(const Call& call, const Plan& plan, MakeWalker make_walker);

  void run();

  // A walker calls this as it leaves a span's queries. It is true for the last, once they have met all their rows.
  bool completes(int64_t entry, int64_t first_column);

  const Call& call;
  const Plan& plan;

 private:
  Walker& walker(int shard);
  void begin_sums(Place at, bool whole) const;
  void end_sums(Place at, bool whole) const;

  void share_batch();
  void share_entry(int64_t entry);
  template <class Work>
  void run_rounds(int64_t entry, int64_t rounds, Work work);
  void walk_block(int shard, int64_t round, int dim, int64_t outer);
  void walk_entries(int shard, int64_t begin, int64_t end);

  MakeWalker make_walker_;
  std::vector<std::unique_ptr<Walker>> walkers_;
  std::vector<Sum*> kept_;  // those that are not simply written
  std::mutex mutex_;
  std::map<std::pair<int64_t, int64_t>, int64_t> visits_;
};

}  // namespace pairkit
