// Puts the arrivals of a race in order.
#pragma once

#include "sampling/workers.h"

namespace pairkit::sampling {

struct Arrival {
  double log_time;
  int64_t item;

  // A total order, so that the winners do not depend on how the items were shared between threads.
  bool operator<(const Arrival& other) const {
    return log_time < other.log_time || (log_time == other.log_time && item < other.item);
  }
};

// Writes the items of the earliest `count` out of `size` arrivals, in order. `spare` has room for `size` too, and
// both are overwritten.
void write_earliest(Arrival* arrivals, Arrival* spare, int64_t size, int64_t count, int64_t* out, Workers workers);

}  // namespace pairkit::sampling
