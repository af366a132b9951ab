// A call with its measure, profile and reduction, for T, the type that is computed in.
#pragma once

#include "pairs/measures/measure.h"
#include "pairs/pairsets/pairset.h"
#include "pairs/reductions/reduction.h"
#include "pairs/terms/term.h"
#include "pairs/totals.h"

namespace pairkit {

template <class T>
struct Operation : Call {
  // Reads and checks Python's operation.
  Operation(const Fields& operation, const Arguments& arguments);

  // Shards work on copies of these.
  MeasurePointer<T> measure;
  std::vector<TermPointer<T>> terms;  // none for a plain distance
  std::unique_ptr<ReductionRecord<T>> reduction;
  Totals<T> x1_gradient, second_gradient, weights_gradient;
  Totals<double> params_gradient;

  Totals<T>& x2_gradient() { return one_set() ? x1_gradient : second_gradient; }
};

// The kinds of an operation's records, and which of its optional parts it has.
struct Combination {
  const PairSetKind& pairs;
  const MeasureKind& measure;
  const ReductionKind& reduction;
  bool one_set, has_weights, has_profile;

  // Why it cannot be computed, or null if it can.
  const char* obstacle() const;
};

}  // namespace pairkit
