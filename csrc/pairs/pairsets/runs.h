// What the walks share whose tiles are runs of whole batch entries.
#pragma once

#include "pairs/plan.h"
#include "pairs/totals.h"

namespace pairkit {

inline void cut_in_runs(const Call& call, Plan& plan) {
  // Threads that store to different ends do not fault in the same pages.
  plan.lot = round_up(ceil_div(call.batch.entries(), plan.shards), plan.depth);
  plan.spans.push_back({{0, call.n(), 0, call.m()}});
  plan.rows_once = plan.columns_once = plan.points_once = true;
}

// to = x - y + shift. The subtraction's rounding error is kept, as the shift may cancel the rest. It writes whole
// vectors.
template <class T>
PK_INLINE void subtract_shifted(const T* xs, const T* ys, double shift, int64_t count, T* to) {
  using V = Vec<T>;
  const T high = T(shift), low = T(shift - high);
  const auto shifted = [=](V x, V y) {
    const V difference = x - y, lost_y = x - difference;
    const V error = (x - (difference + lost_y)) + (lost_y - y);
    return (difference + high) + keep(error == error, error + low);
  };
  int64_t k = 0;
  for (; k + kLanes<T> <= count; k += kLanes<T>) store(to + k, shifted(load(xs + k), load(ys + k)));
  if (k < count) store(to + k, shifted(load_first(xs + k, int(count - k)), load_first(ys + k, int(count - k))));
}

// Adds `width` numbers for each of some entries, from `at` on, to a gradient that they may share.
template <class T>
void add_by_entry(Totals<T>& gradient, Place at, int count, int64_t width, const T* terms) {
  if (!gradient) return;
  if (!gradient.shared) return gradient.add(at, 0, terms, count * width);
  for (int e = 0; e < count; ++e) gradient.add({at.shard, at.entry + e}, 0, terms + e * width, width);
}

}  // namespace pairkit
