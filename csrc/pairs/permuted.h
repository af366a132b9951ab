// The inner products of one symmetric matrix with permutations of another: the statistics of `hsic_test`.
#pragma once

#include "base/array.h"
#include "base/team.h"

namespace pairkit {

// sums[p] = sum over i and j of fixed[i][j] * moved[orders[p][i]][orders[p][j]], in float64. All are contiguous.
template <class T>
void sum_permuted(const Array& fixed, const Array& moved, const Array& orders, const Array& sums, Team& team);

}  // namespace pairkit
