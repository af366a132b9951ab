#include "pairs/groups.h"

#include <algorithm>
#include <numeric>

namespace pairkit {
namespace {

int64_t label_of(const Array& column, int64_t row) { return column.as<int64_t>()[row * column.stride(0)]; }

// It is stable.
void sort_by(const Array& column, std::vector<int64_t>& rows) {
  const auto label = [&](int64_t row) { return label_of(column, row); };
  const auto [lowest, highest] = std::ranges::minmax(rows, {}, label);
  const uint64_t least = label(lowest), range = label(highest) - least;
  if (range > 4 * rows.size()) return void(std::ranges::stable_sort(rows, {}, label));
  std::vector<int64_t> starts(range + 2), sorted(rows.size());
  for (const int64_t row : rows) ++starts[label(row) - least + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (const int64_t row : rows) sorted[starts[label(row) - least]++] = row;
  rows = std::move(sorted);
}

}  // namespace

Grouping group_rows(const std::vector<Array>& columns) {
  require(!columns.empty(), "there must be labels");
  const int64_t n = columns[0].elements();
  for (const Array& column : columns)
    require(column.dims == 1 && column.dtype == Dtype::kInt64 && column.size(0) == n && n > 0,
            "labels must be equal vectors of int64");
  std::vector<int64_t> rows(n);
  std::iota(rows.begin(), rows.end(), 0);
  for (auto column = columns.rbegin(); column != columns.rend(); ++column) sort_by(*column, rows);

  const auto differs = [&](const Array& column, int64_t i) {
    return label_of(column, rows[i]) != label_of(column, rows[i - 1]);
  };
  Grouping grouping;
  grouping.order.reserve(n), grouping.members.reserve(3 * n);
  std::vector<int64_t> starts{0};  // of the stratum's groups
  for (int64_t i = 1, cell = 0; i <= n; ++i) {
    const bool ends_stratum = i == n || std::any_of(columns.begin(), columns.end() - 1,
                                                    [&](const Array& column) { return differs(column, i); });
    if (ends_stratum || differs(columns.back(), i)) starts.push_back(i);
    if (!ends_stratum) continue;
    // A group meets each of the others in its stratum once. Alone it adds 0, even if it holds NaN.
    const int64_t others = std::ssize(starts) - 2;
    for (int64_t group = 0; group <= others; ++group, ++cell) {
      const double weight = 1.0 / double(starts[group + 1] - starts[group]);
      for (int64_t at = starts[group]; at < starts[group + 1] && others > 0; ++at) {
        grouping.order.push_back(rows[at]);
        for (const double number : {weight, double(others), double(cell)}) grouping.members.push_back(number);
      }
    }
    if (others > 0) grouping.bounds.push_back(std::ssize(grouping.order));
    starts.assign(1, i);
  }
  return grouping;
}

}  // namespace pairkit
