// Chooses a search's method from its shapes. The data have their say later: a screen may give up.
#include "pairs/search/search.h"

namespace pairkit {
namespace {

// Below this, a power of a quotient that underflows still matters.
constexpr double kLeastTreeNorm = 0.25;

bool allows(Method method, const Call& call, const Search& search) {
  const MeasureTraits& traits = call.measure_traits;
  if (method == Method::kScan) return true;
  if (std::max(call.n(), call.m()) > kMostNumbered) return false;
  if (method == Method::kTree) return traits.norm >= kLeastTreeNorm && call.d() <= kWidestTree;
  if (method == Method::kLeastTwo) return traits.norm == 2 && search.k == 1 && call.d() <= kDepth;
  return (traits.norm == 2 || traits.is_product) && call.d() <= kWidestRounded &&
         byte_instructions().product != ByteProduct::kNone;
}

bool tree_pays(const Call& call, const Search& search) {
  const double n = double(call.n()), m = double(call.m()), d = double(call.d());
  if (d > 8) return false;
  // The rows that a vector of queries meets, if they fill their space.
  const double met = (40 + 4.0 * double(search.k)) * std::pow(2.0, d - 1);
  const double build = search.store ? 0 : 100;
  return m > met && n * (m - met) > build * m;
}

bool screen_pays(const Call& call, const Search& search) {
  return call.d() >= 8 && call.m() >= 64 * search.k + 256 && (search.store || call.n() >= 4);
}

}  // namespace

Method choose_method(const Call& call, const Search& search) {
  if (forced_method && allows(*forced_method, call, search)) return *forced_method;
  if (allows(Method::kTree, call, search) && tree_pays(call, search)) return Method::kTree;
  if (allows(Method::kLeastTwo, call, search) && call.n() >= 256 && call.m() >= 32 && call.m() <= 1024)
    return Method::kLeastTwo;
  return allows(Method::kScreen, call, search) && screen_pays(call, search) ? Method::kScreen : Method::kScan;
}

}  // namespace pairkit
