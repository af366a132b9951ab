// Every row of x1 against every row of x2.
#include "pairs/pairsets/tiled.h"

namespace pairkit {
namespace {

class AllPairs : public Tiled {
 public:
  static constexpr Takes kTakes{};

  AllPairs(const Fields&, Call&) {}

 private:
  bool is_triangle(const Call& call) const override { return call.one_set() && call.reduction_traits.uses_symmetry; }
};

}  // namespace

PK_PAIR_SET(all, AllPairs);

}  // namespace pairkit
