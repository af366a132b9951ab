#include "pairs/describe.h"

#include "pairs/operation.h"

namespace pairkit {
namespace {

nb::object checked(PyObject* made) {
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

nb::object frozen(nb::handle items) { return checked(PyFrozenSet_New(items.ptr())); }

// Interned, as Python's own names are, so that comparing them compares addresses.
nb::object name_of(std::string_view literal) { return checked(PyUnicode_InternFromString(literal.data())); }

template <class Kind>
nb::object names_in_table() {
  nb::list names;
  for (const Kind& kind : Table<Kind>::all()) names.append(name_of(kind.name));
  return frozen(names);
}

const char* path_of(const Call& call, const Plan& plan) {
  if (plan.method) return plan.method;
  if (plan.expand && call.measure_traits.expands) return "expanded";
  return call.measure_traits.fuses && fuses(plan.layout, call.d(), bool(call.weights)) ? "fused" : "direct";
}

}  // namespace

nb::dict describe(const Call& call, const Plan& plan) {
  constexpr const char *kLayouts[] = {"across", "along", "paired", "stacked"},
                       *kKeepings[] = {"written", "copied", "owned"};
  nb::list spans, owned_dims;
  for (const Span& span : plan.spans) {
    nb::dict described;
    described["rows"] = nb::make_tuple(span.row_begin, span.row_end);
    described["columns"] = nb::make_tuple(span.column_begin, span.column_end);
    described["round"] = span.round;
    described["shard"] = span.shard == Span::kAnyShard ? nb::none() : nb::cast(span.shard);
    spans.append(described);
  }
  for (const int dim : plan.owned_dims) owned_dims.append(-1 - dim);
  nb::dict sums, described;
  for (size_t i = 0; i < call.sums.size(); ++i) sums[call.sums[i]->name] = kKeepings[int(plan.keeping[i])];
  described["layout"] = kLayouts[int(plan.layout)];
  described["tile"] = nb::make_tuple(plan.height, plan.width);
  described["transposed"] = plan.transposed;
  described["triangle"] = plan.triangle;
  described["path"] = path_of(call, plan);
  described["expanded_gradient"] = plan.expand_gradient;
  described["threads"] = plan.shards;
  described["by_entry"] = plan.by_entry;
  described["owned_dims"] = owned_dims;
  described["spans"] = spans;
  described["sums"] = sums;
  return described;
}

void describe_tables(nb::module_& module) {
  module.attr("PAIR_SETS") = names_in_table<PairSetKind>();
  module.attr("MEASURES") = names_in_table<MeasureKind>();
  module.attr("TERMS") = names_in_table<TermKind>();
  nb::dict reductions;
  nb::list combinations;
  for (const ReductionKind& reduction : Table<ReductionKind>::all()) {
    nb::list taken;
    for (const std::string_view name : reduction.pair_sets) {
      const PairSetKind& pairs = Table<PairSetKind>::find(name);
      taken.append(name_of(name));
      for (const MeasureKind& measure : Table<MeasureKind>::all()) {
        const nb::object names[] = {name_of(name), name_of(measure.name), name_of(reduction.name)};
        for (int parts = 0; parts < 8; ++parts) {
          const Combination it{pairs, measure, reduction, bool(parts & 1), bool(parts & 2), bool(parts & 4)};
          if (it.obstacle()) continue;
          combinations.append(nb::make_tuple(names[0], names[1], names[2], it.one_set, it.has_weights, it.has_profile));
        }
      }
    }
    reductions[name_of(reduction.name)] = frozen(taken);
  }
  module.attr("REDUCTIONS") = reductions;
  module.attr("COMBINATIONS") = frozen(combinations);
}

}  // namespace pairkit
