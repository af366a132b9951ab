// A race that ends at a time fixed beforehand, and spends random numbers only on the items that arrive by then.
//
// Lay the items end to end, each as long as its weight times the limit, and jump an exponential distance. An
// exponential forgets what it has passed, so the items passed do not arrive, the item landed on does, and the
// distance into it is its E. The next jump starts at that item's end. Whole blocks are passed by their sums.
#pragma once

#include <vector>

#include "sampling/arrivals.h"
#include "sampling/philox.h"
#include "sampling/seen.h"

namespace pairkit::sampling {

class Sprint {
 public:
  // Writes the first arrivals that are not in `seen`, and returns how many: nearly always `count`, and never more.
  template <class T>
  int64_t run(Stream stream, const T* weights, int64_t size, const SeenBits& seen, int64_t count, int64_t* out,
              Workers workers);

 private:
  Buffer<double> sums_;
  Buffer<Arrival> spare_;
  std::vector<std::vector<Arrival>> arrivals_;  // of each shard
};

}  // namespace pairkit::sampling
