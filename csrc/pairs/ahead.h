// Memory that a sink will soon touch. A tile's lines are too short for the hardware to prefetch, so the inner
// loops request them a few at a time while they compute.
#pragma once

#include <vector>

#include "base/simd.h"

namespace pairkit {

class Ahead {
 public:
  // Fewer pairs than this are in the cache already.
  static constexpr int64_t kWorthwhile = 1 << 17;

  void clear() { runs_.clear(), next_ = 0; }
  void add(const char* first, int64_t bytes) { runs_.push_back({first, first + bytes}); }

  // Spreads what is left over this many calls of step().
  void pace(int64_t steps) {
    if (next_ < runs_.size()) per_step_ = (runs_.size() - next_ + steps - 1) / steps;
  }
  PK_INLINE void step() {
    for (const size_t end = std::min(next_ + per_step_, runs_.size()); next_ < end; ++next_) {
      const Run run = runs_[next_];
      for (const char* line = run.first; line < run.end; line += 64) __builtin_prefetch(line, 0, 2);
      __builtin_prefetch(run.end - 1, 0, 2);
    }
  }

 private:
  struct Run {
    const char *first, *end;
  };
  std::vector<Run> runs_;
  size_t next_ = 0, per_step_ = 0;
};

}  // namespace pairkit
