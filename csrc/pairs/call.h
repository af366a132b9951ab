// What one request from Python holds whatever type it is computed in: enough to plan it.
#pragma once

#include <memory>
#include <vector>

#include "base/fields.h"
#include "base/team.h"
#include "pairs/batch.h"
#include "pairs/sum.h"
#include "pairs/traits.h"

namespace pairkit {

class Harvest;
class PairSet;

// Each tensor has two dimensions of its own after the batch's.
struct Arguments {
  Arguments(Team& team, const Fields& second_record) : team(team), second_record(second_record) {}

  Array x1, second;  // without a second set, x1 is paired with itself
  // Forward fills `result`. Backward fills the gradients, and may be given the result.
  Array result, upstream;
  Outputs gradients{nullptr};
  Team& team;
  const Fields& second_record;  // Python's record of the second set, or else of x1, while the operation is read
  // If there is neither a result nor an upstream: fills in an array of which the shape is given.
  const std::function<void(Array&)>* make_result = nullptr;
  // Takes the pairs of a search whose result only counts them.
  Harvest* harvest = nullptr;
};

struct Call : Arguments {
  Call(const Arguments& arguments, int item_bytes);
  ~Call();

  int item_bytes;  // of the type that is computed in
  Batch batch;
  std::unique_ptr<PairSet> pairs;
  Array weights;  // (1, d): multiplies each feature's term
  Array params;   // (terms, 3): scale, rate and shape of each term of the profile
  MeasureTraits measure_traits;
  ReductionTraits reduction_traits;
  std::vector<Sum*> sums;

  bool backward() const { return bool(upstream); }
  bool one_set() const { return !second; }
  const Array& x2() const { return second ? second : x1; }
  int64_t n() const { return x1.size(-2); }
  int64_t m() const { return x2().size(-2); }
  int64_t d() const { return x1.size(-1); }
  int64_t term_count() const { return params ? params.size(-2) : 0; }
  int lanes() const { return kVectorBytes / item_bytes; }
  // Of the sums.
  int64_t output_bytes() const;

  // Records call these as they are read, so that no kernel reads or writes out of bounds.

  // Broadcasts the batch with the array's, if that is present.
  void include(const Array& array);
  // The same, for an array of this shape.
  void include(const Array& array, int64_t rows, int64_t columns);
  static void expect(const Array& array, int64_t rows, int64_t columns);
  // Once all operands are included.
  void expect_result(int64_t rows, int64_t columns);

  // Makes `sum` the result, if this is forward.
  void sum_result(Sum& sum, Side side);
  // For a reduction whose backward can give the result as well: the same, if "result" is among the gradients.
  void sum_result_in_backward(Sum& sum) { sum_gradient(sum, "result", upstream, Side::kNeither); }
  // Makes `sum` the gradient of an operand, if that was asked for.
  void sum_gradient(Sum& sum, FieldName name, const Array& operand, Side side);
  // What indexes a sum with a row for each point of x1.
  Side side_of_x1() const { return one_set() ? Side::kBoth : Side::kX1; }
};

}  // namespace pairkit
