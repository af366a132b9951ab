// An output that many tiles add to, such as a gradient, as the plan and the scheduler see it.
#pragma once

#include "base/array.h"

namespace pairkit {

struct Call;
struct Plan;

// Which point of a pair chooses the row of a sum that the pair adds to.
enum class Side { kX1, kX2, kBoth, kNeither };

// How shards keep out of each other's way.
enum class Keeping {
  kWritten,  // each element gets one term, which is stored
  kCopied,   // each shard has a copy, and the copies are merged in a fixed order
  kOwned,    // it exists once, and in any round each row has one owner
};

// The shard at work and the batch entry that it is on.
struct Place {
  int shard;
  int64_t entry;
};

class Sum {
 public:
  virtual void open(const Call& call, const Plan& plan, Keeping keeping) = 0;
  // These enclose the additions to one entry, or all of them if the sum is kept whole. Every shard that may add calls
  // both, in rounds of their own if there are several such shards.
  virtual void begin(Place at) = 0;
  virtual void end(Place at) = 0;

  // False if nobody asked for it.
  explicit operator bool() const { return bool(out); }

  const char* name = "";
  Array out;
  Side side = Side::kNeither;
  bool shared = false;   // between batch entries
  const int item_bytes;  // of the type that is summed in

 protected:
  explicit Sum(int item_bytes) : item_bytes(item_bytes) {}
  ~Sum() = default;
};

}  // namespace pairkit
