// The shards that prepare one batch entry: all of them, or just the one that took it.
#pragma once

#include "base/array.h"
#include "base/team.h"

namespace pairkit {

struct Crew {
  Team& team;
  int shards;

  // Fewer shards, for `work` in about the units of a nanosecond. Waking the others takes some microseconds.
  Crew for_work(double work) const { return {team, work < 4e4 ? 1 : shards}; }

  // Calls work(begin, end) on pieces of [0, count), as the shards come free, and watches for Ctrl-C.
  template <class Work>
  void share(int64_t count, int64_t piece, Work work) const {
    std::atomic<int64_t> taken{0};
    const auto task = [&](int) {
      for (int64_t begin; (begin = taken.fetch_add(piece)) < count;) {
        work(begin, std::min(begin + piece, count));
        if (count > piece) team.advance(0);
      }
    };
    team.run(count > piece ? shards : 1, std::cref(task));
  }
};

}  // namespace pairkit
