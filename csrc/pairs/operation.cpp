#include "pairs/operation.h"

namespace pairkit {

const char* Combination::obstacle() const {
  if (std::ranges::find(reduction.pair_sets, pairs.name) == reduction.pair_sets.end()) {
    return "the reduction does not take this pair set";
  }
  if (one_set ? !pairs.takes.one_set : !pairs.takes.two_sets) return "the pair set takes another number of sets";
  if (has_weights && !pairs.takes.weights) return "the pair set takes no weights";
  if (has_profile && !pairs.takes.profile) return "the pair set takes no profile";
  if (measure.needs_profile && !has_profile) return "the measure needs a profile";
  if (has_profile && reduction.searches) return "the reduction takes no profile";
  if (measure.is_similarity && reduction.searches) return "the reduction takes no similarity";
  if (has_weights && !measure.takes_weights) return "the measure takes no weights";
  if (measure.needs_picked_pairs && !pairs.takes.picks && !reduction.searches)
    return "the measure takes only pairs that are picked one by one";
  return nullptr;
}

template <class T>
Operation<T>::Operation(const Fields& operation, const Arguments& arguments) : Call(arguments, sizeof(T)) {
  const Fields pairs_fields = operation.record("pairs"), measure_fields = operation.record("measure");
  const Fields profile_fields = operation.record("profile"), reduction_fields = operation.record("reduction");
  weights = measure_fields.tensor("weights");
  const Combination kinds{Table<PairSetKind>::find(pairs_fields.name()),
                          Table<MeasureKind>::find(measure_fields.name()),
                          Table<ReductionKind>::find(reduction_fields.name()),
                          one_set(),
                          bool(weights),
                          bool(profile_fields)};
  if (const char* obstacle = kinds.obstacle()) refuse(obstacle);

  pairs = kinds.pairs.read(pairs_fields, *this);
  if (weights) include(weights, 1, d());
  measure = kinds.measure.read.get<T>()(measure_fields);
  measure_traits = measure->traits();
  if (profile_fields) {
    const Fields listed = profile_fields.record("terms");
    terms.resize(listed.size());
    for (int t = 0; t < int(terms.size()); ++t) {
      const Fields term = listed[t];
      terms[t] = Table<TermKind>::find(term.name()).read.get<T>()(term);
    }
    include(params = profile_fields.tensor("params"), terms.size(), 3);
  }
  require(measure->fits(d(), term_count()), "the factors do not add up to the features and the terms");
  reduction = kinds.reduction.read.get<T>()(reduction_fields, *this);
  reduction_traits = reduction->traits;

  sum_gradient(x1_gradient, "x1", x1, side_of_x1());
  sum_gradient(second_gradient, "x2", second, Side::kX2);
  sum_gradient(weights_gradient, "weights", weights, Side::kNeither);
  sum_gradient(params_gradient, "params", params, Side::kNeither);
  require(gradients.all_taken(), "a gradient was asked for that the native kernels do not compute");
  require(!(result && batch.shares(result)) && !(upstream && batch.shares(upstream)),
          "the result has the wrong batch shape");
  for (Sum* sum : sums) sum->shared = batch.shares(sum->out);
}

template struct Operation<float>;
template struct Operation<double>;

}  // namespace pairkit
