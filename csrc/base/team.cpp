#include "base/team.h"

#include <algorithm>
#include <cfenv>
#include <stdexcept>

#include "base/scratch.h"

namespace pairkit {
namespace {

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);
ParallelFor torch_parallel_for = nullptr;

}  // namespace

using namespace std::chrono_literals;

struct Team::Run {
  Team& team;
  const std::function<void(int64_t, int)>& task;
  int shards;
  int64_t tasks;
  // `torch.set_flush_denormal` reaches only its caller, and a tile's bits must not depend on who takes it.
  std::fenv_t environment{};
  std::atomic<int64_t> claimed{0}, finished{0};
};

Team::Team(int threads, std::function<void(double)> poll) : threads_(std::max(threads, 1)), poll_(std::move(poll)) {
  keep_scratch_for(threads);
}

void Team::borrow_threads(uintptr_t parallel_for) { torch_parallel_for = reinterpret_cast<ParallelFor>(parallel_for); }

void Team::run(int shards, const std::function<void(int)>& task) {
  if (shards == 1) return task(0);
  run_rounds(1, shards, [&](int64_t, int shard) { task(shard); });
}

void Team::run_rounds(int64_t rounds, int shards, const std::function<void(int64_t, int)>& task) {
  if (shards == 1) {
    for (int64_t round = 0; round < rounds; ++round) task(round, 0);
    return;
  }
  Run run{*this, task, shards, rounds * shards};
  std::fegetenv(&run.environment);
  const auto enter = [](int64_t, int64_t, void* context) {
    Run& joined = *static_cast<Run*>(context);
    joined.team.take_part(joined);
  };
  if (torch_parallel_for(0, shards, 1, enter, &run) != 0) throw std::runtime_error("torch could not start its threads");
  if (failure_) std::rethrow_exception(failure_);
}

// Tasks are claimed in order, not assigned, so a thread only ever waits for those that are running.
void Team::take_part(Run& run) {
  std::fenv_t own;
  std::fegetenv(&own);
  std::fesetenv(&run.environment);
  for (int64_t next; !stopped_ && (next = run.claimed) < run.tasks;) {
    const int64_t round = next / run.shards;
    wait_for(run, round * run.shards);
    if (stopped_ || !run.claimed.compare_exchange_strong(next, next + 1)) continue;
    const auto task = [&] { run.task(round, int(next % run.shards)); };
    guarded(std::cref(task));
    ++run.finished;
  }
  std::fesetenv(&own);
  // Only the calling thread can see Ctrl-C, so it keeps watch until the others finish.
  if (std::this_thread::get_id() == caller_) wait_for(run, run.tasks);
}

void Team::wait_for(const Run& run, int64_t finished) {
  if (run.finished >= finished) return;
  const auto idle_since = Clock::now();
  while (run.finished < finished && !stopped_) {
    if (std::this_thread::get_id() == caller_) guarded([&] { poll_if_due(); });
    if (Clock::now() - idle_since > 20ms) std::this_thread::sleep_for(1ms);
    std::this_thread::yield();
  }
}

void Team::advance(int64_t work) {
  done_.fetch_add(work, std::memory_order_relaxed);
  if (stopped_) throw Stopped{};
  if (std::this_thread::get_id() == caller_) poll_if_due();
}

void Team::poll_if_due() {
  const auto now = Clock::now();
  if (now < next_poll_) return;
  // The first visit only starts the clock, so that short calls never take the GIL.
  const bool started = next_poll_ != Clock::time_point{};
  next_poll_ = now + 100ms;
  if (started) poll_(share_done());
}

void Team::guarded(const std::function<void()>& action) {
  try {
    action();
  } catch (...) {
    if (!stopped_.exchange(true)) failure_ = std::current_exception();
  }
}

}  // namespace pairkit
