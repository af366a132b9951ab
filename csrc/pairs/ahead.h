// Memory that the walk will soon touch. A tile's lines are too short for the hardware to prefetch, so the inner
// loops request them a few at a time while they compute.
#pragma once

#include <vector>

#include "base/simd.h"

namespace pairkit {

// The address may lie past the end of the array.
PK_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

class Ahead {
 public:
  // Fewer pairs than this are in the cache already.
  static constexpr int64_t kWorthwhile = 1 << 17;

  void clear() { runs_.clear(), current_ = {}, next_ = lines_ = per_step_ = 0; }
  void add(const char* first, int64_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(first);
    runs_.push_back({address / kLine * kLine, address + bytes});
    lines_ += (address % kLine + bytes + kLine - 1) / kLine;
  }

  // Spreads what is left over this many calls of step(). A burst would stall until it had arrived.
  void pace(int64_t steps) {
    if (lines_ > 0) per_step_ = (std::exchange(lines_, 0) + steps - 1) / steps;
  }
  PK_INLINE void step() {
    if (per_step_ == 0) return;
    Run run = current_;
    for (size_t left = per_step_; left > 0; --left, run.first += kLine) {
      if (run.first >= run.end) {
        if (next_ == runs_.size()) return void(per_step_ = 0);
        run = runs_[next_++];
      }
      __builtin_prefetch(reinterpret_cast<const void*>(run.first), 0, 2);
    }
    current_ = run;
  }

 private:
  static constexpr uintptr_t kLine = 64;
  struct Run {
    uintptr_t first = 0, end = 0;
  };
  std::vector<Run> runs_;
  Run current_;
  size_t next_ = 0, lines_ = 0, per_step_ = 0;
};

}  // namespace pairkit
