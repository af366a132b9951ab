// What Python asks of a search; one set of one batch entry, and what is prepared for it.
#pragma once

#include <mutex>

#include "pairs/operation.h"
#include "pairs/search/digits.h"
#include "pairs/search/filter.h"
#include "pairs/search/harvest.h"
#include "pairs/search/shortlist.h"
#include "pairs/search/store.h"
#include "pairs/search/tree.h"

namespace pairkit {

enum class Method { kScan, kScreen, kTree, kLeastTwo, kStream };
inline constexpr const char* kMethodNames[] = {"scan", "screen", "tree", "least two", "stream"};

struct Search {
  int64_t k;                       // within one set, the query counts too
  Array limits;                    // (n, 1), if there are any
  Array mask;                      // (m, 1), if there is one
  Array query_labels, row_labels;  // (n, 1) and (m, 1), if there are any
  Store* store;                    // null unless the rows are kept
  Harvest* harvest;                // if there is one, the limits are radii, and it takes the rows within them

  // How many rows a query is taken to find. A radius does not tell.
  int64_t usual_k() const { return harvest ? std::min<int64_t>(k, 16) : k; }
  // How many it may hold candidates for. Those that are all kept are results, and the harvest watches them.
  int64_t held_k(int64_t m) const { return harvest && k >= m ? usual_k() : k; }
};

// How the queries of one set search its rows.
struct Approach {
  Region window;  // the rows, and the queries as columns
  Method method;
  // Kept rows include those that are masked, which are then turned away as they are offered. Otherwise they are not
  // met.
  bool uses_store;
  double cost;  // in nanoseconds, roughly
};

// The work of all searches so far. Tests read it, as they may not read a clock.
struct Tally {
  std::atomic<int64_t> scanned{0}, screened{0}, in_leaves{0}, expanded{0}, streamed{0}, measured{0};  // pairs
  std::atomic<int64_t> prepared{0};                                                                   // rows
};
inline Tally tally;

// What a method makes of one set. It points into no tensor, so it may be kept.
template <class T>
struct Prepared {
  Distinct distinct;
  Tree<T> tree;
  Centre<T> centre;
  Digits digits;         // of all the distinct rows, or of none
  Buffer<uint8_t> bits;  // the same, of all rows
};

template <class T>
struct Task {
  int64_t entry = -1;
  Region window{};  // all else counts its queries and rows from the window's first
  Method method;
  Matrix x1, x2;
  Matrix limits;  // it has no data if there are none
  Filter filter;
  Buffer<T> weights;
  // Each feature's factor in a norm, if there are weights. It has room for whole vectors.
  Buffer<T> scales;
  std::shared_ptr<const Prepared<T>> queries, rows;

  // Where spans share a query's rows: what they have found so far, in order, by the query's place.
  std::vector<std::vector<Measured<T>>> merged;
  std::mutex mutex;

  int64_t n() const { return window.columns(); }
  int64_t m() const { return window.rows(); }

  // A tree has its own order.
  int64_t query_at(int64_t place) const {
    return method == Method::kTree ? queries->tree.numbers()[place] : queries->distinct[place];
  }
};

}  // namespace pairkit
