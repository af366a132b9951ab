#include "pairs/search/bind.h"

#include <nanobind/stl/string_view.h>

#include "pairs/search/search.h"

namespace pairkit {
namespace {

nb::capsule new_store() {
  return nb::capsule(new Store, Store::kCapsule, [](void* store) noexcept { delete static_cast<Store*>(store); });
}

void force_search(std::string_view name) {
  const auto found = std::ranges::find(kMethodNames, name);
  require(name.empty() || found != std::end(kMethodNames), "there is no such method of search");
  forced_method = name.empty() ? std::nullopt : std::optional(Method(found - kMethodNames));
}

nb::dict take_tally() {
  nb::dict counts;
  counts["scanned"] = tally.scanned.exchange(0);
  counts["screened"] = tally.screened.exchange(0);
  counts["in_leaves"] = tally.in_leaves.exchange(0);
  counts["expanded"] = tally.expanded.exchange(0);
  counts["streamed"] = tally.streamed.exchange(0);
  counts["measured"] = tally.measured.exchange(0);
  counts["prepared"] = tally.prepared.exchange(0);
  return counts;
}

}  // namespace

void bind_search(nb::module_& module) {
  constexpr const char* kProducts[] = {"none", "16-bit sums", "32-bit sums"};
  module.attr("BYTE_PRODUCTS") = kProducts[int(byte_instructions().product)];
  module.def("new_store", new_store);
  module.def("force_search", force_search,
             "For tests: the method of all searches that allow it, or \"\" to choose again.");
  module.def("take_tally", take_tally, "For tests: the work of the searches since the last call.");
}

}  // namespace pairkit
