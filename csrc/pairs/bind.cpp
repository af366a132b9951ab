#include "pairs/bind.h"

#include <nanobind/stl/string_view.h>

#include "pairs/drivers.h"
#include "pairs/fold.h"

namespace pairkit {
namespace {

void read_operands(const nb::tuple& tensors, Array (*read)(nb::handle), Operands& to) {
  require(tensors.size() == 6, "expected six operands");
  for (size_t i = 0; i < 6; ++i) {
    if (!tensors[i].is_none()) *to.all()[i] = read(tensors[i]);
  }
}

void read_job(const nb::tuple& job, const nb::tuple& operands, Call& call) {
  require(job.size() >= 5, "expected a job");
  call.sink = nb::cast<std::string_view>(job[0]);
  call.measure = nb::cast<std::string_view>(job[1]);
  call.p = nb::cast<double>(job[2]);
  for (nb::handle kind : job[3]) call.terms.push_back(nb::cast<int>(kind));
  call.option = nb::cast<double>(job[4]);
  read_operands(operands, read_tensor, call.in);
}

// The checks that hold for every sink.
void check(Call& call) {
  const auto include = [&](const Array& array) {
    if (!array) return;
    require(array.dims >= 2 && array.elements() > 0, "operands must be non-empty matrices");
    call.batch.include(array);
  };
  require(call.in.x1 && (call.result || call.upstream), "points and a result are required");
  for (const Array* operand : call.in.all()) include(*operand);
  include(call.result);
  include(call.upstream);
  Call::expect(call.x2(), call.m(), call.d());
  if (call.in.weights) Call::expect(call.in.weights, 1, call.d());
  if (!call.terms.empty()) Call::expect(call.in.params, call.terms.size(), 3);
  for (size_t i = 0; i < 6; ++i) {
    const Array &gradient = *call.gradients.all()[i], *operand = call.in.all()[i];
    const bool matches = gradient.dims == operand->dims &&
                         std::equal(gradient.shape, gradient.shape + std::max(gradient.dims, 0), operand->shape);
    require(!gradient || matches, "a gradient's shape differs from its operand's");
  }
}

void run(Call& call, int threads, nb::handle progress) {
  check(call);
  Team team = make_team(threads, progress);
  const bool wide = call.in.x1.dtype == Dtype::kFloat64 || call.x2().dtype == Dtype::kFloat64;
  nb::gil_scoped_release released;
  if (call.sink == "rowwise") return wide ? walk_row_by_row<double>(call, team) : walk_row_by_row<float>(call, team);
  if (call.sink == "indexed") return wide ? walk_indexed<double>(call, team) : walk_indexed<float>(call, team);
  wide ? walk_all_pairs<double>(call, team) : walk_all_pairs<float>(call, team);
}

void forward(const nb::tuple& job, const nb::tuple& operands, nb::handle result, int threads, nb::handle progress) {
  Call call;
  read_job(job, operands, call);
  call.result = read_output(result);
  run(call, threads, progress);
}

void backward(const nb::tuple& job, const nb::tuple& operands, nb::handle result, nb::handle upstream,
              const nb::tuple& gradients, int threads) {
  Call call;
  read_job(job, operands, call);
  call.result = read_tensor(result);
  call.upstream = read_tensor(upstream);
  read_operands(gradients, read_output, call.gradients);
  run(call, threads, nb::handle(Py_None));
}

void fold_square(nb::handle square, nb::handle flat, bool mirror, int threads) {
  const Array from = read_tensor(square), to = read_output(flat);
  Team team = make_team(threads);
  nb::gil_scoped_release released;
  from.dtype == Dtype::kFloat64 ? fold<double>(from, to, mirror, team) : fold<float>(from, to, mirror, team);
}

}  // namespace

void bind_pairs(nb::module_& module) {
  using namespace nb::literals;
  module.def("forward", forward, "job"_a, "operands"_a, "result"_a, "threads"_a, "progress"_a.none());
  module.def("fold", fold_square);
  module.def("backward", backward, "job"_a, "operands"_a, "result"_a.none(), "upstream"_a, "gradients"_a, "threads"_a);
}

}  // namespace pairkit
