// The threads of one call, borrowed from torch's pool, and the way that the call is interrupted.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>

namespace pairkit {

class Team {
 public:
  // Takes the address of `torch_parallel_for`.
  static void borrow_threads(uintptr_t parallel_for);

  // `poll` runs on the calling thread about ten times a second, with the share of the work that is done. It
  // stops the call by throwing.
  Team(int threads, std::function<void(double)> poll);

  int threads() const { return threads_; }

  // Runs task(0) ... task(shards - 1), and rethrows the first exception. Torch may grant a single thread, so no task
  // may wait for another, and state belongs to a shard, not a thread.
  void run(int shards, const std::function<void(int)>& task);

  // The same for task(round, shard), where a round starts once the one before has ended. It wakes the threads only
  // once, as that may take a whole time slice on a busy machine.
  void run_rounds(int64_t rounds, int shards, const std::function<void(int64_t, int)>& task);

  // Sets the total for advance(), in any unit.
  void expect(double work) { expected_ = work; }
  double share_done() const { return double(done_) / expected_; }

  // Tasks call this after each millisecond or so of work. It throws if the call is to stop.
  void advance(int64_t work);

 private:
  using Clock = std::chrono::steady_clock;
  struct Stopped {};
  struct Run;

  void take_part(Run& run);
  void wait_for(const Run& run, int64_t finished);
  void poll_if_due();
  void guarded(const std::function<void()>& action);

  int threads_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::function<void(double)> poll_;
  double expected_ = 1;
  Clock::time_point next_poll_{};
  std::atomic<int64_t> done_{0};
  std::atomic<bool> stopped_{false};
  std::exception_ptr failure_;
};

}  // namespace pairkit
