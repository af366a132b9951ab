// The threads of one call, taken from torch's OpenMP pool, and the way that the call is interrupted.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>

namespace pairkit {

class Team {
 public:
  // `poll` runs on the calling thread about ten times a second, with the share of the work that is done. It
  // stops the call by throwing.
  Team(int threads, std::function<void(double)> poll) : threads_(threads), poll_(std::move(poll)) {}

  int threads() const { return threads_; }

  // Runs task(0) ... task(shards - 1), with shards <= threads(), and rethrows the first exception. State
  // belongs to a shard, not a thread, so results do not depend on how many threads OpenMP grants.
  void run(int shards, const std::function<void(int)>& task);

  // Sets the total for advance(), in any unit.
  void expect(double work) { expected_ = work; }

  // Tasks call this after each millisecond or so of work. It throws if the call is to stop.
  void advance(int64_t work);

 private:
  using Clock = std::chrono::steady_clock;
  struct Stopped {};

  void poll_if_due();
  void guarded(const std::function<void()>& action);

  int threads_;
  std::function<void(double)> poll_;
  double expected_ = 1;
  Clock::time_point next_poll_{};
  std::atomic<int64_t> done_{0};
  std::atomic<bool> stopped_{false};
  std::exception_ptr failure_;
};

}  // namespace pairkit
