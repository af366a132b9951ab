// One batch entry of a search, and what is prepared for it.
#pragma once

#include <mutex>

#include "pairs/operation.h"
#include "pairs/search/digits.h"
#include "pairs/search/shortlist.h"
#include "pairs/search/tree.h"

namespace pairkit {

enum class Method { kScan, kScreen, kTree, kLeastTwo, kStream };
inline constexpr const char* kMethodNames[] = {"scan", "screen", "tree", "least two", "stream"};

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
  Method method;
  Matrix x1, x2;
  Buffer<T> weights;
  // Each feature's factor in a norm, if there are weights. It has room for whole vectors.
  Buffer<T> scales;
  std::shared_ptr<const Prepared<T>> queries, rows;

  // Where spans share a query's rows: what they have found so far, in order, by the query's place.
  std::vector<std::vector<Measured<T>>> merged;
  std::mutex mutex;

  // A tree has its own order.
  int64_t query_at(int64_t place) const {
    return method == Method::kTree ? queries->tree.numbers()[place] : queries->distinct[place];
  }
};

}  // namespace pairkit
