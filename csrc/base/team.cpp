#include "base/team.h"

#include <omp.h>

#include <cfenv>
#include <thread>

namespace pairkit {

using namespace std::chrono_literals;

void Team::run(int shards, const std::function<void(int)>& task) {
  if (shards == 1) return task(0);
  std::atomic<int> unfinished{shards};
  // `torch.set_flush_denormal` reaches only its caller, and a tile's bits must not depend on who takes it.
  std::fenv_t callers;
  std::fegetenv(&callers);
  // Always the whole pool: OpenMP ends and restarts threads whenever the team's size changes.
#pragma omp parallel num_threads(threads_)
  {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    for (int shard = omp_get_thread_num(); shard < shards; shard += omp_get_num_threads()) {
      guarded([&] { task(shard); });
      --unfinished;
    }
    std::fesetenv(&own);
    // Only the calling thread can see Ctrl-C, so it keeps watch until the others finish.
    if (omp_get_thread_num() == 0) {
      const auto idle_since = Clock::now();
      while (unfinished > 0 && !stopped_) {
        guarded([&] { poll_if_due(); });
        if (Clock::now() - idle_since > 20ms) std::this_thread::sleep_for(1ms);
        std::this_thread::yield();
      }
    }
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Team::advance(int64_t work) {
  done_.fetch_add(work, std::memory_order_relaxed);
  if (stopped_) throw Stopped{};
  if (omp_get_thread_num() == 0) poll_if_due();
}

void Team::poll_if_due() {
  const auto now = Clock::now();
  if (now < next_poll_) return;
  // The first visit only starts the clock, so that short calls never take the GIL.
  const bool started = next_poll_ != Clock::time_point{};
  next_poll_ = now + 100ms;
  if (started) poll_(done_ / expected_);
}

void Team::guarded(const std::function<void()>& action) {
  try {
    action();
  } catch (...) {
    if (!stopped_.exchange(true)) failure_ = std::current_exception();
  }
}

}  // namespace pairkit
