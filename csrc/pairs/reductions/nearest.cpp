// The indices of the k rows of x2 nearest to each row of x1, nearest first. Without x2, a row is not its own neighbor.
// There is no backward. It narrows all pairs to those of a search, which `search/` walks.
#include "pairs/search/search.h"

namespace pairkit {
namespace {

template <class T>
std::unique_ptr<ReductionRecord<T>> read_nearest(const Fields& fields, Call& call) {
  const int64_t k = fields.integer("k");
  require(!call.backward() && call.result.dtype == Dtype::kInt64, "neighbors are int64 and have no gradient");
  require(1 <= k && k <= call.m() - call.one_set(), "k is out of range");
  call.expect_result(call.n(), k);
  const Search search{k + call.one_set(), fields.tensor("limits"),
                      static_cast<Store*>(call.second_record.pointer("store", Store::kCapsule))};
  if (search.limits) call.include(search.limits, call.n(), 1);
  call.pairs = make_pruned<T>(call, search);

  auto record = std::make_unique<ReductionRecord<T>>();
  // Each span warms up its own gates, which only a long run of candidates repays.
  const bool splits = call.n() < 64 || call.m() > 1024 * (k + 8);
  record->traits = {.output = splits ? ReductionTraits::Output::kMerged : ReductionTraits::Output::kPerQuery,
                    .transposed = true,
                    .column_bytes = 3 * k * int64_t{sizeof(typename Shortlist<T>::Candidate)}};
  return record;
}

}  // namespace

extern const bool reduction_nearest =
    Table<ReductionKind>::add({"nearest", {"all"}, true, {read_nearest<float>, read_nearest<double>}});

}  // namespace pairkit
