// The boundary with Python. Tensors are read through their Python attributes, so the module needs no
// libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include "base/array.h"
#include "base/team.h"

namespace pairkit {

namespace nb = nanobind;

// Called once, when the module is imported.
void look_up_torch();

// Views a CPU tensor, or None. Throws unless the tensor's storage covers every element.
Array read_tensor(nb::handle tensor);

// Views a freshly allocated tensor that is about to be filled, and asks for huge pages if it is large.
Array read_output(nb::handle tensor);

// A team that Ctrl-C stops, and that reports the share done to `progress` unless that is None. Run it with
// the GIL released.
Team make_team(int threads, nb::handle progress = nb::handle(Py_None));

}  // namespace pairkit
