#include "pairs/bind.h"

#include <numeric>

#include "pairs/computation.h"
#include "pairs/describe.h"
#include "pairs/entry.h"
#include "pairs/fold.h"
#include "pairs/groups.h"
#include "pairs/permuted.h"
#include "pairs/search/bind.h"
#include "pairs/search/harvest.h"

namespace pairkit {
namespace {

Computation read(nb::handle described, nb::handle result, nb::handle upstream, nb::handle gradients, Team& team,
                 Harvest* harvest = nullptr) {
  const Fields fields(described.inc_ref().ptr()), first = fields.record("x1"), second = fields.record("x2");
  Arguments arguments(team, second ? second : first);
  arguments.x1 = first.tensor("data");
  if (second) arguments.second = second.tensor("data");
  arguments.result = upstream.is_none() ? read_output(result) : read_tensor(result);
  arguments.upstream = read_tensor(upstream);
  arguments.gradients = Outputs(gradients.ptr());
  arguments.harvest = harvest;
  return Computation(fields, arguments);
}

void forward(nb::handle operation, nb::handle result, int threads, nb::handle progress) {
  Team team = make_team(threads, progress);
  read(operation, result, Py_None, {}, team).run();
}

// The indices and the values, or None if there are more than `most`. The counts must be zeros.
nb::object list_pairs(nb::handle operation, nb::handle counts, int64_t most, nb::handle allocate, int threads,
                      nb::handle progress) {
  for (bool may_count = true;; may_count = false) {
    Team team = make_team(threads, progress);
    Harvest harvest(most, may_count);
    Computation computation = read(operation, counts, Py_None, {}, team, &harvest);
    try {
      computation.run();
    } catch (const Harvest::TooMany&) {
      return nb::none();
    }
    if (harvest.only_counts()) continue;
    const Call& call = computation.call();
    const int64_t* each = call.result.as<int64_t>();
    const int64_t total = std::accumulate(each, each + call.result.elements(), int64_t{0});
    if (total > most) return nb::none();
    Array rows(Dtype::kInt64, {total}), values(call.item_bytes == 4 ? Dtype::kFloat32 : Dtype::kFloat64, {total});
    nb::object found = nb::make_tuple(allocate_as(allocate, rows), allocate_as(allocate, values));
    {
      nb::gil_scoped_release released;
      harvest.join(each, rows.as<int64_t>(), values.data, team);
    }
    return found;
  }
}

void backward(nb::handle operation, nb::handle result, nb::handle upstream, const nb::dict& gradients, int threads) {
  Team team = make_team(threads);
  read(operation, result, upstream, gradients, team).run();
}

nb::dict plan_of(nb::handle operation, nb::handle result, nb::handle upstream, const nb::dict& gradients, int threads) {
  Team team = make_team(threads);
  Computation computation = read(operation, result, upstream, gradients, team);
  return describe(computation.call(), computation.plan());
}

void fold_square(nb::handle square, nb::handle flat, bool mirror, int threads) {
  const Array from = read_tensor(square), to = read_output(flat);
  Team team = make_team(threads);
  nb::gil_scoped_release released;
  from.dtype == Dtype::kFloat64 ? fold<double>(from, to, mirror, team) : fold<float>(from, to, mirror, team);
}

void permuted(nb::handle fixed, nb::handle moved, nb::handle orders, nb::handle sums, int threads) {
  const Array first = read_tensor(fixed), second = read_tensor(moved), places = read_tensor(orders),
              to = read_output(sums);
  Team team = make_team(threads);
  nb::gil_scoped_release released;
  (first.dtype == Dtype::kFloat64 ? sum_permuted<double> : sum_permuted<float>)(first, second, places, to, team);
}

nb::tuple group(const nb::list& labels, nb::handle allocate) {
  std::vector<Array> columns;
  for (const nb::handle column : labels) columns.push_back(read_tensor(column));
  const Grouping grouping = [&] {
    nb::gil_scoped_release released;
    return group_rows(columns);
  }();
  const auto as_tensor = [&]<class T>(const std::vector<T>& numbers, Array array) {
    nb::object tensor = allocate_as(allocate, array);
    std::ranges::copy(numbers, array.as<T>());
    return tensor;
  };
  const int64_t rows = std::ssize(grouping.order);
  return nb::make_tuple(as_tensor(grouping.order, {Dtype::kInt64, {rows}}),
                        as_tensor(grouping.members, {Dtype::kFloat64, {rows, 3}}),
                        as_tensor(grouping.bounds, {Dtype::kInt64, {std::ssize(grouping.bounds), 1}}));
}

}  // namespace

void bind_pairs(nb::module_& module) {
  using namespace nb::literals;
  module.def("forward", forward, "operation"_a, "result"_a, "threads"_a, "progress"_a.none());
  module.def("list_pairs", list_pairs, "operation"_a, "counts"_a, "most"_a, "allocate"_a, "threads"_a,
             "progress"_a.none());
  module.def("backward", backward, "operation"_a, "result"_a.none(), "upstream"_a, "gradients"_a, "threads"_a);
  module.def("plan", plan_of, "operation"_a, "result"_a.none(), "upstream"_a.none(), "gradients"_a, "threads"_a,
             "What `backward` would do with these arguments, or `forward` if there is no upstream.");
  module.def("fold", fold_square);
  module.def("sum_permuted", permuted);
  module.def("group", group);
  bind_entry(module);
  bind_search(module);
  describe_tables(module);
}

}  // namespace pairkit
