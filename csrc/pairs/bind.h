#pragma once

#include "base/python.h"

namespace pairkit {

// Adds everything but sampling. `forward`, `backward`, `list_pairs` and `plan` take an operation as
// _pairs/operation.py describes it.
void bind_pairs(nb::module_& module);

}  // namespace pairkit
