// The reductions that look up each row of x1 in x2. Without x2, a row does not find itself. They have no backward, and
// narrow the pairs to those of a search, which `search/` walks.
#include "pairs/search/search.h"

namespace pairkit {
namespace {

// For `k` rows a query, at most.
template <class T>
std::unique_ptr<ReductionRecord<T>> read_search(const Fields& fields, Call& call, int64_t k, const Array& limits) {
  require(!call.backward() && call.result.dtype == Dtype::kInt64, "neighbors are int64 and have no gradient");
  require(1 <= k && k <= call.m() - call.one_set(), "k is out of range");
  const Search search{k + call.one_set(),
                      limits,
                      fields.tensor("mask"),
                      fields.tensor("query_labels"),
                      fields.tensor("row_labels"),
                      static_cast<Store*>(call.second_record.pointer("store", Store::kCapsule)),
                      call.harvest};
  if (limits) call.include(limits, call.n(), 1);
  if (search.mask) call.include(search.mask, call.m(), 1);
  if (search.query_labels || search.row_labels) {
    call.include(search.query_labels, call.n(), 1), call.include(search.row_labels, call.m(), 1);
    require(search.query_labels.dtype == Dtype::kInt64 && search.row_labels.dtype == Dtype::kInt64, "labels are int64");
  }
  require(!search.mask || search.mask.dtype == Dtype::kByte, "a mask is boolean");
  require(!(search.mask || search.harvest) || call.m() <= kMostNumbered,
          "a search with a mask or a radius takes fewer than 2**31 rows; pass them in parts");
  int64_t longest = call.pairs->regions().empty() ? call.m() : 0;
  for (const Region& set : call.pairs->regions()) longest = std::max(longest, set.columns());
  call.pairs = make_pruned<T>(call, search);

  auto record = std::make_unique<ReductionRecord<T>>();
  // Each span warms up its own gates, which only a long run of candidates repays.
  const bool splits = call.n() < 64 || call.m() > 1024 * (search.usual_k() + 8);
  record->traits = {.output = splits ? ReductionTraits::Output::kMerged : ReductionTraits::Output::kPerQuery,
                    .transposed = true,
                    .column_bytes = 3 * search.held_k(longest) * int64_t{sizeof(typename Shortlist<T>::Candidate)}};
  return record;
}

// The indices of the k nearest, nearest first, and then -1.
template <class T>
std::unique_ptr<ReductionRecord<T>> read_nearest(const Fields& fields, Call& call) {
  require(!call.harvest, "the nearest rows are not a list of pairs");
  call.expect_result(call.n(), fields.integer("k"));
  return read_search<T>(fields, call, fields.integer("k"), fields.tensor("limits"));
}

// The number within each query's radius. The rows go to the harvest.
template <class T>
std::unique_ptr<ReductionRecord<T>> read_within(const Fields& fields, Call& call) {
  const Array radii = fields.tensor("radii");
  require(call.harvest && radii, "the rows within a radius are a list of pairs");
  call.expect_result(call.n(), 1);
  auto record = read_search<T>(fields, call, fields.integer("most"), radii);
  call.harvest->open(call.batch.entries() * call.n(), sizeof(T), fields.flag("sort"));
  return record;
}

}  // namespace

extern const bool reduction_nearest =
    Table<ReductionKind>::add({"nearest", {"all", "sets"}, true, {read_nearest<float>, read_nearest<double>}});
extern const bool reduction_within =
    Table<ReductionKind>::add({"within", {"all", "sets"}, true, {read_within<float>, read_within<double>}});

}  // namespace pairkit
