#include "pairs/bind.h"

#include <optional>

#include "pairs/describe.h"
#include "pairs/fold.h"
#include "pairs/operation.h"
#include "pairs/search/bind.h"

namespace pairkit {
namespace {

// Reads the operation, in the type that its points ask for, and gives it to `use`.
template <class Use>
auto with_operation(nb::handle described, nb::handle result, nb::handle upstream, nb::handle gradients, Team& team,
                    Use use) {
  const Fields fields(described.inc_ref().ptr()), first = fields.record("x1"), second = fields.record("x2");
  const Arguments arguments{first.tensor("data"),
                            second ? second.tensor("data") : read_tensor(Py_None),
                            upstream.is_none() ? read_output(result) : read_tensor(result),
                            read_tensor(upstream),
                            Outputs(gradients.ptr()),
                            team,
                            second ? second : first};
  if (arguments.x1.dtype == Dtype::kFloat64 || arguments.second.dtype == Dtype::kFloat64) {
    Operation<double> operation(fields, arguments);
    return use(operation);
  }
  Operation<float> operation(fields, arguments);
  return use(operation);
}

constexpr auto compute = [](auto& operation) {
  const Plan plan = make_plan(operation);
  // The shortest calls would notice giving up the GIL, and nobody notices that they keep it.
  const double polls = plan.entry_cost * operation.batch.entries() / std::max<int64_t>(plan.work_per_poll, 1);
  std::optional<nb::gil_scoped_release> released;
  if (polls > 0.01) released.emplace();
  Scheduler(operation, plan, [&](Scheduler& scheduler) { return operation.pairs->walker(operation, scheduler); }).run();
};

void forward(nb::handle operation, nb::handle result, int threads, nb::handle progress) {
  Team team = make_team(threads, progress);
  with_operation(operation, result, Py_None, {}, team, compute);
}

void backward(nb::handle operation, nb::handle result, nb::handle upstream, const nb::dict& gradients, int threads) {
  Team team = make_team(threads);
  with_operation(operation, result, upstream, gradients, team, compute);
}

nb::dict plan_of(nb::handle operation, nb::handle result, nb::handle upstream, const nb::dict& gradients, int threads) {
  Team team = make_team(threads);
  return with_operation(operation, result, upstream, gradients, team,
                        [](const Call& call) { return describe(call, make_plan(call)); });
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
  module.def("forward", forward, "operation"_a, "result"_a, "threads"_a, "progress"_a.none());
  module.def("backward", backward, "operation"_a, "result"_a.none(), "upstream"_a, "gradients"_a, "threads"_a);
  module.def("plan", plan_of, "operation"_a, "result"_a.none(), "upstream"_a.none(), "gradients"_a, "threads"_a,
             "What `backward` would do with these arguments, or `forward` if there is no upstream.");
  module.def("fold", fold_square);
  bind_search(module);
  describe_tables(module);
}

}  // namespace pairkit
