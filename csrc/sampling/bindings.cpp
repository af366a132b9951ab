// The samplers as Python sees them: pure functions of their arguments. `seed` and `output` are the addresses
// of int64 tensors that the caller made, because reading their layout would take longer than a handful of
// draws.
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

template <class T = int64_t>
T* output_at(uintptr_t address, int64_t count) {
  require(address && count > 0, "the output is empty");
  return with_huge_pages(reinterpret_cast<T*>(address), count);
}

// `random_` leaves 63 bits, and `randint` below 2^62 the lower 62 of the same: a traced call repeats an eager
// one.
Seed seed_at(uintptr_t address) {
  require(address, "the seed has no memory");
  return Seed(*reinterpret_cast<const uint64_t*>(address) % (uint64_t{1} << 62));
}

Array read_weights(nb::handle tensor) {
  const Array weights = read_tensor(tensor);
  require(weights.dtype == Dtype::kFloat32 || weights.dtype == Dtype::kFloat64, "weights must be float32 or float64");
  require(weights.dims >= 1 && weights.elements() > 0 && (weights.size(-1) == 1 || weights.stride(-1) == 1),
          "weights must have contiguous rows that are not empty");
  return weights;
}

void uniform(uintptr_t seed, int64_t population, int64_t count, bool replace, uintptr_t output, int threads) {
  require(population >= (replace ? 1 : count), "the population is too small");
  int64_t* out = output_at(output, count);
  const auto draw = replace ? draw_uniform : draw_uniform_distinct;
  run(threads, count, [&](Workers workers) { draw(seed_at(seed), population, count, out, workers); });
}

void subsets(uintptr_t seed, int64_t population, int64_t rows, int64_t count, uintptr_t output, int threads) {
  require(0 < count && count <= population, "the population is too small");
  int64_t* out = output_at(output, rows * count);
  run(threads, rows * count,
      [&](Workers workers) { draw_uniform_rows(seed_at(seed), population, rows, count, out, workers); });
}

bool weighted(uintptr_t seed, nb::handle tensor, int64_t count, bool replace, uintptr_t output, int threads) {
  const Array weights = read_weights(tensor);
  const int64_t draws = weights.elements() / weights.size(-1) * count;
  int64_t* out = output_at(output, draws);
  return run(threads, weights.elements() + draws,
             [&](Workers workers) { return draw_weighted(seed_at(seed), weights, count, replace, out, workers); });
}

bool alias_table(nb::handle tensor, uintptr_t output, int threads) {
  const Array weights = read_weights(tensor);
  require(weights.dims == 1, "an alias table takes one row of weights");
  AliasColumn* table = output_at<AliasColumn>(output, weights.size(0));
  return run(threads, weights.size(0), [&](Workers workers) { return tabulate_alias(weights, table, workers); });
}

void alias(uintptr_t seed, nb::handle tensor, int64_t count, uintptr_t output, int threads) {
  const Array table = read_tensor(tensor);
  require(
      table.dtype == Dtype::kInt64 && table.dims == 2 && table.size(0) > 0 && table.size(1) == 2 && table.contiguous(),
      "this is not an alias table");
  int64_t* out = output_at(output, count);
  run(threads, count, [&](Workers workers) {
    draw_alias(Streams(seed_at(seed), 0), table.as<AliasColumn>(), table.size(0), count, out, workers);
  });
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
  module.def("draw_uniform", uniform);
  module.def("draw_subsets", subsets);
  module.def("draw_weighted", weighted);
  module.def("build_alias", alias_table);
  module.def("draw_alias", alias);
  module.def("philox", philox);
}

}  // namespace pairkit
