// From a square matrix to the condensed order of its pairs: `condense`, and the backward of `squareform`.
#pragma once

#include "base/array.h"
#include "base/team.h"

namespace pairkit {

// Fills `flat`, (..., 1, n(n-1)/2), with the entries above the diagonal, plus their mirror images if asked.
template <class T>
void fold(const Array& square, const Array& flat, bool mirror, Team& team);

}  // namespace pairkit
