// The choice of a search's method, its preparation, and its pair set.
#pragma once

#include <optional>

#include "pairs/search/task.h"

namespace pairkit {

// For tests: the method of every search whose measure and width allow it. It then gives up only on rows that it cannot
// bound.
inline std::optional<Method> forced_method;

// The sets of all batch entries.
inline int64_t tasks_of(const Call& call) {
  return call.batch.entries() * std::max<int64_t>(std::ssize(call.pairs->sets()), 1);
}

// For a window's queries (columns) and rows.
Approach choose_approach(const Call& call, const Search& search, const Region& window);

// Makes the task that of a window of a batch entry. `panels` is how many times each row will be read.
template <class T>
void prepare_task(const Call& call, const Search& search, const Approach& approach, int64_t panels, int64_t entry,
                  const Crew& crew, Task<T>& task);

// The pairs that may be found, among those of the call's pair set. It walks them itself.
template <class T>
std::unique_ptr<PairSet> make_pruned(const Call& call, const Search& search);

}  // namespace pairkit
