// The native entry: plain eager calls, from the caller's own tensors to the result, with no operation made in Python.
#pragma once

#include "base/python.h"

namespace pairkit {

void bind_entry(nb::module_& module);

}  // namespace pairkit
