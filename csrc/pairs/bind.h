#pragma once

#include "base/python.h"

namespace pairkit {

// Adds `forward`, `backward` and `plan`, which take an operation as _pairs/operation.py describes it, and `fold`.
void bind_pairs(nb::module_& module);

}  // namespace pairkit
