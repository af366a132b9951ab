// Sorts labelled rows into the segments and the members of a contrast between groups.
#pragma once

#include <vector>

#include "base/array.h"

namespace pairkit {

struct Grouping {
  std::vector<int64_t> order;   // the rows of the strata that have several groups, by stratum, then group, then row
  std::vector<double> members;  // three numbers for each of those
  std::vector<int64_t> bounds{0};
};

// Each column is a vector of int64. The last has the groups, and the others together the strata.
Grouping group_rows(const std::vector<Array>& columns);

}  // namespace pairkit
