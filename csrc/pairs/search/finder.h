// A finder is one shard's way of offering a selection every pair that may pass its gates.
#pragma once

#include "pairs/search/selection.h"

namespace pairkit {

template <class T>
class Finder {
 public:
  virtual ~Finder() = default;

  virtual Offers offers() const = 0;
  // The panel counts places among the task's queries (columns) and rows. Returns false if it gives up.
  virtual bool find(const Task<T>& task, const Region& panel, Selection<T>& selection) = 0;
};

template <class T>
using FinderPointer = std::unique_ptr<Finder<T>>;

// Each reports its work to the walker.
template <class T>
FinderPointer<T> make_scan(const Operation<T>& call, const Plan& plan, Walker& walker);
template <class T>
FinderPointer<T> make_screen(const Operation<T>& call, Walker& walker, bool may_give_up);
template <class T>
FinderPointer<T> make_descent(const Operation<T>& call, Walker& walker);
template <class T>
FinderPointer<T> make_reach(const Operation<T>& call, const Search& search, Walker& walker);
template <class T>
FinderPointer<T> make_least_two(const Operation<T>& call, Walker& walker, bool may_give_up);
template <class T>
FinderPointer<T> make_stream(const Operation<T>& call, Walker& walker, bool may_give_up);

// The most queries in a stream's panel.
inline constexpr int kStreamWidth = 16;
// The work of a query in a tree, in the units of tile_work(). It is only for the progress bar and for Ctrl-C.
inline constexpr int64_t kDescentWork = 20'000;

}  // namespace pairkit
