// Cuts an entry into rounds of spans, so that within a round no two shards add to the same row of a sum.
#pragma once

#include <span>

#include "pairs/plan.h"

namespace pairkit {

// Blocks of rows and of columns start at multiples of these.
struct Grain {
  int64_t rows, columns;
};

// For two sets. If only one side needs owners, each shard takes a block of it. If both do, it keeps a block of columns
// and meets another block of rows in each round: a Latin square. Regions share no row or column, and rise in size.
void cut_in_blocks(std::span<const Region> regions, bool own_rows, bool own_columns, Grain grain, Plan& plan);

// For squares on the diagonal of one set, where a span adds to both its blocks. There are two blocks for each shard,
// and they meet as in a round-robin tournament.
void cut_in_tournament(std::span<const Region> squares, int64_t grain, Plan& plan);

}  // namespace pairkit
