// Walker's alias method. The table is built in integers, so nothing is left over to land on a zero weight.
#pragma once

#include "sampling/cumulative.h"

namespace pairkit::sampling {

// A draw picks a column, and keeps it if a 62-bit coin is below `keep`; otherwise it takes the alias.
struct AliasColumn {
  int64_t keep, alias;
};

// `sums` was built from the same weights.
template <class T>
void build_alias(const T* weights, int64_t size, const Cumulative<T>& sums, AliasColumn* table, Workers workers);

void draw_alias(Streams streams, const AliasColumn* table, int64_t size, int64_t count, int64_t* out, Workers workers);

}  // namespace pairkit::sampling
