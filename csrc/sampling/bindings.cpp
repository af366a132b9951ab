// The samplers as Python sees them: pure functions of their arguments. `seed` is an int64 tensor. Each makes its own
// result with `allocate`, and gives None for weights that are not valid.
#include "sampling/bindings.h"

#include "sampling/uniform.h"
#include "sampling/weighted.h"

namespace pairkit {
namespace {

using namespace sampling;

// Runs the routine, without the GIL unless it has so little to do that taking the GIL back would cost more.
template <class Routine>
auto run(int threads, int64_t work, const Routine& routine) {
  Team team = make_team(threads);
  if (work < 4096) return routine(Workers(team).alone());
  nb::gil_scoped_release released;
  return routine(Workers(team));
}

// The array has its shape.
nb::object new_indices(nb::handle allocate, Array& out) {
  require(out.elements() > 0, "the output is empty");
  out.dtype = Dtype::kInt64;
  return allocate_as(allocate, out);
}

// `random_` leaves 63 bits, and `randint` below 2^62 the lower 62 of the same: a traced call repeats an eager
// one.
Seed seed_in(nb::handle tensor) {
  const Array seed = read_output(tensor);
  require(seed && seed.dtype == Dtype::kInt64 && seed.elements() == 1, "the seed must be one int64");
  return Seed(*seed.as<uint64_t>() % (uint64_t{1} << 62));
}

bool are_rows(const Array& array) {
  return array.dims >= 1 && array.elements() > 0 && (array.size(-1) == 1 || array.stride(-1) == 1);
}

bool are_weights(const Array& weights) {
  return (weights.dtype == Dtype::kFloat32 || weights.dtype == Dtype::kFloat64) && are_rows(weights);
}

Array read_weights(nb::handle tensor) {
  const Array weights = read_tensor(tensor);
  require(are_weights(weights), "weights must be contiguous rows of float32 or float64 that are not empty");
  return weights;
}

nb::object uniform(nb::handle seed_tensor, int64_t population, int64_t count, bool replace, nb::handle allocate,
                   int threads) {
  require(population >= (replace ? 1 : count), "the population is too small");
  const Seed seed = seed_in(seed_tensor);
  Array out(Dtype::kInt64, {count});
  nb::object result = new_indices(allocate, out);
  const auto draw = replace ? draw_uniform : draw_uniform_distinct;
  run(threads, count, [&](Workers workers) { draw(seed, population, count, out.as<int64_t>(), workers); });
  return result;
}

nb::object subsets(nb::handle seed_tensor, int64_t population, int64_t rows, int64_t count, nb::handle allocate,
                   int threads) {
  require(0 < count && count <= population, "the population is too small");
  const Seed seed = seed_in(seed_tensor);
  Array out(Dtype::kInt64, {rows, count});
  nb::object result = new_indices(allocate, out);
  run(threads, rows * count,
      [&](Workers workers) { draw_uniform_rows(seed, population, rows, count, out.as<int64_t>(), workers); });
  return result;
}

template <auto Draw = draw_weighted>
nb::object by_weights(const Seed seed, const Array& weights, int64_t count, bool replace, nb::handle allocate,
                      int threads) {
  Array out = weights;
  out.shape[out.dims - 1] = count;
  nb::object result = new_indices(allocate, out);
  const auto draw = [&](Workers workers) { return Draw(seed, weights, count, replace, out.as<int64_t>(), workers); };
  return run(threads, weights.elements() + out.elements(), draw) ? result : nb::none();
}

nb::object weighted(nb::handle seed, nb::handle tensor, int64_t count, bool replace, nb::handle allocate, int threads) {
  return by_weights(seed_in(seed), read_weights(tensor), count, replace, allocate, threads);
}

nb::object by_logits(nb::handle seed, nb::handle tensor, int64_t count, bool replace, nb::handle allocate,
                     int threads) {
  const Array logits = read_tensor(tensor);
  require(logits.dtype <= Dtype::kFloat64 && are_rows(logits),
          "logits must be contiguous rows of floats that are not empty");
  return by_weights<draw_logits>(seed_in(seed), logits, count, replace, allocate, threads);
}

// The native entry. `p` is the caller's own argument, and None comes back unless it is plain or absent. Only then is
// `draw_seed` called.
nb::object choose(nb::handle draw_seed, int64_t population, int64_t count, bool replace, nb::handle p,
                  nb::handle allocate, int threads) {
  if (p.is_none()) return uniform(draw_seed(), population, count, replace, allocate, threads);
  Array weights;
  if (!read_plain(p, weights) || !are_weights(weights) || weights.dims != 1 || weights.size(0) != population)
    return nb::none();
  return by_weights(seed_in(draw_seed()), weights, count, replace, allocate, threads);
}

nb::object alias_table(nb::handle tensor, nb::handle allocate, int threads) {
  const Array weights = read_weights(tensor);
  require(weights.dims == 1, "an alias table takes one row of weights");
  Array table(Dtype::kInt64, {weights.size(0), 2});
  nb::object result = new_indices(allocate, table);
  const auto build = [&](Workers workers) { return tabulate_alias(weights, table.as<AliasColumn>(), workers); };
  return run(threads, weights.size(0), build) ? result : nb::none();
}

nb::object alias(nb::handle seed_tensor, nb::handle tensor, int64_t count, nb::handle allocate, int threads) {
  const Array table = read_tensor(tensor);
  require(
      table.dtype == Dtype::kInt64 && table.dims == 2 && table.size(0) > 0 && table.size(1) == 2 && table.contiguous(),
      "this is not an alias table");
  const Seed seed = seed_in(seed_tensor);
  Array out(Dtype::kInt64, {count});
  nb::object result = new_indices(allocate, out);
  run(threads, count, [&](Workers workers) {
    draw_alias(Streams(seed, 0), table.as<AliasColumn>(), table.size(0), count, out.as<int64_t>(), workers);
  });
  return result;
}

// The generator's 128 bits for one key and counter, to compare with its published test vectors.
nb::tuple philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  constexpr int kCounters = kBatch / 2;
  uint64_t words[kBatch];
  const Seed seed(key);
  Stream{&seed, counter_high}.fill(counter_low / kCounters, words);
  return nb::make_tuple(words[counter_low % kCounters], words[kCounters + counter_low % kCounters]);
}

}  // namespace

void bind_sampling(nb::module_& module) {
  using namespace nb::literals;
  module.def("choose", choose, "draw_seed"_a, "population"_a, "count"_a, "replace"_a, "p"_a.none(), "allocate"_a,
             "threads"_a);
  module.def("draw_uniform", uniform);
  module.def("draw_subsets", subsets);
  module.def("draw_weighted", weighted);
  module.def("draw_logits", by_logits);
  module.def("build_alias", alias_table);
  module.def("draw_alias", alias);
  module.def("philox", philox);
}

}  // namespace pairkit
