#include "pairs/call.h"

#include "pairs/pairsets/pairset.h"

namespace pairkit {

Call::Call(const Arguments& arguments, int item_bytes) : Arguments(arguments), item_bytes(item_bytes) {
  require(x1 && (result || upstream || make_result), "points and a result are required");
  for (const Array* array : {&x1, &second, &result, &upstream}) include(*array);
  expect(x2(), m(), d());
}

Call::~Call() = default;

int64_t Call::output_bytes() const {
  int64_t bytes = 0;
  for (const Sum* sum : sums) bytes += sum->out.elements() * item_size(sum->out.dtype);
  return bytes;
}

void Call::include(const Array& array) {
  if (!array) return;
  require(array.dims >= 2 && array.elements() > 0, "operands must be non-empty matrices");
  batch.include(array);
}

void Call::include(const Array& array, int64_t rows, int64_t columns) {
  expect(array, rows, columns);
  include(array);
}

void Call::expect(const Array& array, int64_t rows, int64_t columns) {
  require(array.dims >= 2 && array.size(-2) == rows && array.size(-1) == columns, "an operand has the wrong shape");
}

void Call::expect_result(int64_t rows, int64_t columns) {
  if (make_result) {
    result.dims = batch.dims() + 2;
    for (int dim = 0; dim < batch.dims(); ++dim) result.shape[batch.dims() - 1 - dim] = batch.size(dim);
    result.shape[batch.dims()] = rows, result.shape[batch.dims() + 1] = columns;
    (*make_result)(result);
  }
  if (result) expect(result, rows, columns);
  if (upstream) expect(upstream, rows, columns);
}

void Call::sum_result(Sum& sum, Side side) {
  if (backward()) return;
  sum.name = "result", sum.out = result, sum.side = side;
  sums.push_back(&sum);
}

void Call::sum_gradient(Sum& sum, FieldName name, const Array& operand, Side side) {
  if (!backward() || !operand || !(sum.out = gradients.take(name))) return;
  // Single rows need no dimension of their own.
  if (sum.out.dims == operand.dims - 1) sum.out.insert(-2);
  require(sum.out.dims == operand.dims && std::equal(operand.shape, operand.shape + operand.dims, sum.out.shape),
          "a gradient's shape differs from its operand's");
  sum.name = name.text, sum.side = side;
  sums.push_back(&sum);
}

}  // namespace pairkit
