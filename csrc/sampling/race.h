// Weighted draws without replacement, as a race: item i arrives at time E_i / w_i, with E_i exponential, and
// the order of arrival is that of successive draws. Times are compared as logarithms, which no weight
// overflows.
#pragma once

#include <vector>

#include "sampling/arrivals.h"
#include "sampling/philox.h"
#include "sampling/seen.h"

namespace pairkit::sampling {

class Race {
 public:
  // The first `count` arrivals that are not in `seen`. False if too few have a positive weight.
  template <class T>
  bool run(Stream stream, const T* weights, int64_t size, const SeenBits& seen, int64_t count, int64_t* out,
           Workers workers);

 private:
  Buffer<Arrival> arrivals_, spare_;
  std::vector<int64_t> kept_;
};

}  // namespace pairkit::sampling
