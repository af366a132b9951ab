// Memory for a call's scratch. Malloc gives large blocks back to the system, and faulting them in again can take
// longer than the call's work, so some are kept for the next call.
#pragma once

#include <cstddef>
#include <memory>

namespace pairkit {

struct ReturnScratch {
  size_t bytes = 0;
  void operator()(std::byte* block) const;
};
using Scratch = std::unique_ptr<std::byte[], ReturnScratch>;

Scratch take_scratch(size_t bytes);

// At most 16 MiB are kept, or 4 MiB for each of these threads.
void keep_scratch_for(int threads);

}  // namespace pairkit
