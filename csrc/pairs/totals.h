// The memory behind a Sum. However it is kept, each element's terms are added in an order that the plan fixes, so
// the bits do not depend on timing.
#pragma once

#include <vector>

#include "pairs/call.h"
#include "pairs/compensated.h"

namespace pairkit {

template <class T>
class Totals final : public Sum {
 public:
  Totals() : Sum(sizeof(T)) {}

  void open(const Call& call, const Plan& plan, Keeping keeping) override;
  void begin(Place at) override;
  void end(Place at) override;

  // Adds to the entry's elements from `first` on, counted row by row. A shard may add to a point's row only once for
  // each panel or tile, as `Plan::rows_once` and `columns_once` assume: a written sum keeps the last term.
  void add(Place at, int64_t first, const T* terms, int64_t count);
  // Requests the memory that such an addition will touch.
  void announce(Place at, int64_t first, int64_t count, Ahead& ahead) const;

 private:
  // Padded, so that shards do not write to the same cache line.
  struct Copy : CompensatedArray<T> {
    char padding[64];
  };

  Matrix entry_of_output(int64_t entry) const;
  InPlaceArray<T> owned(Place at) const;
  void merge(Place at);
  template <class Work>
  void for_own_part(int shard, Work work) const;

  const Call* call_ = nullptr;
  Keeping keeping_ = Keeping::kWritten;
  int shards_ = 1;
  bool whole_ = false;    // all entries are summed at once
  bool private_ = false;  // only one shard adds to an entry
  int64_t size_ = 0;
  std::vector<Copy> copies_;
  std::vector<Buffer<T>> beside_;
};

}  // namespace pairkit
