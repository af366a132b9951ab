// What Python asks of a search, and the choice of its method.
#pragma once

#include <optional>

#include "pairs/search/store.h"
#include "pairs/search/task.h"

namespace pairkit {

struct Search {
  int64_t k;     // within one set, the query counts too
  Array limits;  // (n, 1), if there are any
  Store* store;  // null unless the rows are kept
};

// For tests: the method of every search whose measure and width allow it. It then gives up only on rows that it cannot
// bound.
inline std::optional<Method> forced_method;

Method choose_method(const Call& call, const Search& search);

// Makes the task that of a batch entry. `panels` is how many times each row will be read.
template <class T>
void prepare_task(const Call& call, const Search& search, Method method, int64_t panels, int64_t entry,
                  const Crew& crew, Task<T>& task);

// The pairs that may be among the nearest. It walks them itself.
template <class T>
std::unique_ptr<PairSet> make_pruned(const Call& call, const Search& search);

}  // namespace pairkit
