#include "pairs/permuted.h"

#include <atomic>
#include <vector>

#include "pairs/call.h"
#include "pairs/matrix.h"

namespace pairkit {
namespace {

// Permutations that share each row of the moved matrix while it is in L1.
constexpr int64_t kSharingOrders = 8;

// Sums line[j] * row[order[j]] over j from `begin` to n.
template <class T>
double gathered_sum(const T* line, const T* row, const int32_t* order, int64_t begin, int64_t n) {
  constexpr int lanes = kLanes<T>, chain = 32 * lanes;
  double total = 0;
  int64_t j = begin;
  while (j + lanes <= n) {
    Vec<T> sum{};
    for (const int64_t end = std::min(j + chain, n); j + lanes <= end; j += lanes) {
      // Gather instructions are slower than this on most processors.
      Vec<T> gathered;
      PK_UNROLL
      for (int lane = 0; lane < lanes; ++lane) gathered[lane] = row[order[j + lane]];
      sum = mul_add(load(line + j), gathered, sum);
    }
    total += sum_lanes(sum);
  }
  for (; j < n; ++j) total += double(line[j]) * row[order[j]];
  return total;
}

}  // namespace

template <class T>
void sum_permuted(const Array& fixed, const Array& moved, const Array& orders, const Array& sums, Team& team) {
  require(fixed.dims == 2 && fixed.is_like(moved) && orders.dims == 2 && sums.dims == 1,
          "an operand has the wrong shape");
  const int64_t n = fixed.size(0), count = sums.size(0);
  Call::expect(fixed, n, n), Call::expect(orders, count, n);
  require(fixed.contiguous() && orders.contiguous() && sums.contiguous() && n < INT32_MAX,
          "operands must be contiguous");
  require(fixed.dtype == kDtypeOf<T> && orders.dtype == Dtype::kInt64 && sums.dtype == Dtype::kFloat64,
          "an operand has the wrong dtype");
  std::atomic<int64_t> taken{0};
  team.expect(double(count));
  team.run(team.threads(), [&](int) {
    std::vector<int32_t> forward(kSharingOrders * n), inverse(kSharingOrders * n);
    for (int64_t first; (first = taken.fetch_add(kSharingOrders)) < count;) {
      const int64_t held = std::min(kSharingOrders, count - first);
      for (int64_t at = 0; at < held * n; ++at) {
        const int64_t place = orders.as<int64_t>()[first * n + at];
        require(0 <= place && place < n, "an index is out of range");
        forward[at] = int32_t(place), inverse[at - at % n + place] = int32_t(at % n);
      }
      double totals[kSharingOrders] = {};
      for (int64_t a = 0; a < n; ++a) {
        const T* row = moved.as<T>() + a * n;
        for (int64_t p = 0; p < held; ++p) {
          const int64_t i = inverse[p * n + a];
          const T* line = fixed.as<T>() + i * n;
          totals[p] += double(line[i]) * row[a] + 2 * gathered_sum(line, row, &forward[p * n], i + 1, n);
        }
      }
      std::copy_n(totals, held, sums.as<double>() + first);
      team.advance(held);
    }
  });
}

template void sum_permuted<float>(const Array&, const Array&, const Array&, const Array&, Team&);
template void sum_permuted<double>(const Array&, const Array&, const Array&, const Array&, Team&);

}  // namespace pairkit
