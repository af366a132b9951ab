// The ways through a call's pairs. T is the type that is computed in.
#pragma once

#include "base/team.h"
#include "pairs/call.h"

namespace pairkit {

// Every row of x1 against every row of x2, through the call's sink.
template <class T>
void walk_all_pairs(const Call& call, Team& team);

// One pair per batch entry: x1 and x2 are (..., 1, d).
template <class T>
void walk_row_by_row(const Call& call, Team& team);

// Each row of x1 against the rows of x2 that its line of `right` names.
template <class T>
void walk_indexed(const Call& call, Team& team);

}  // namespace pairkit
