#pragma once

#include "base/python.h"

namespace pairkit {

// Adds `forward` and `backward`, which take a job and its operands as _formulas/job.py lays them out.
void bind_pairs(nb::module_& module);

}  // namespace pairkit
