// How the samplers use threads and scratch memory.
#pragma once

#include <algorithm>
#include <atomic>

#include "base/array.h"
#include "base/buffer.h"
#include "base/pages.h"
#include "base/team.h"

namespace pairkit::sampling {

class Workers {
 public:
  explicit Workers(Team& team) : team_(team), threads_(team.threads()) {}

  // For work that is ordered, or that is already on one of several threads.
  Workers alone() const {
    Workers one = *this;
    one.threads_ = 1;
    return one;
  }

  // How many threads `count` items deserve, if `grain` of them are just worth waking one.
  int shards(int64_t count, int64_t grain) const { return int(std::clamp<int64_t>(count / grain, 1, threads_)); }

  template <class Task>
  void run(int shards, const Task& task) const {
    shards == 1 ? task(0) : team_.run(shards, std::cref(task));
  }

  // Calls task(begin, end) on consecutive ranges of `grain` items, and lets Ctrl-C in between them.
  template <class Task>
  void for_ranges(int64_t count, int64_t grain, const Task& task) const {
    if (count <= grain) return task(int64_t{0}, count);
    std::atomic<int64_t> next{0};
    run(shards(count, grain), [&](int) {
      for (int64_t begin; (begin = next.fetch_add(grain, std::memory_order_relaxed)) < count;) {
        task(begin, std::min(begin + grain, count));
        allow_interrupt();
      }
    });
  }

  void allow_interrupt() const { team_.advance(0); }

 private:
  Team& team_;
  int threads_;
};

template <class T>
T* reserve_large(Buffer<T>& buffer, int64_t count) {
  T* data = buffer.reserve(count);
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(data), count * sizeof(T));
  return data;
}

}  // namespace pairkit::sampling
