// Plans and tables as Python values.
#pragma once

#include "base/python.h"
#include "pairs/plan.h"

namespace pairkit {

__attribute__((cold)) nb::dict describe(const Call& call, const Plan& plan);

// Adds PAIR_SETS, MEASURES and TERMS, which are sets of names; REDUCTIONS, which maps a name to those of the pair sets
// that it takes; and COMBINATIONS, the set of all (pair set, measure, reduction, one set, has weights, has profile)
// that can be computed.
__attribute__((cold)) void describe_tables(nb::module_& module);

}  // namespace pairkit
