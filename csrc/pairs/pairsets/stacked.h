// The walk for batches of tiny matrices, whose reduction stores each pair in order. A tile is a run of whole entries.
#pragma once

#include "pairs/pairsets/pairset.h"

namespace pairkit {

// Plans the call's tiles so, if it can be stacked and an entry then takes fewer than so many cycles.
bool choose_stack(const Call& call, double cycles_otherwise, Plan& plan);

// `shift` is added to each difference of single rows.
template <class T>
std::unique_ptr<Walker> stacked_walker(Operation<T>& operation, Scheduler& scheduler, double shift = 0);

}  // namespace pairkit
