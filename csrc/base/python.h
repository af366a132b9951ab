// The boundary with Python. Tensors are read through DLPack, so the module needs no libtorch.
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

// Views a caller's own argument if it is a plain CPU tensor of floats that is neither empty nor vast.
bool read_plain(nb::handle argument, Array& array);

// Whether autocast asks for a wider result than this.
bool is_widened(Dtype dtype);

// A contiguous tensor of the array's shape and dtype, which the array then views. `allocate` takes the sizes, the
// strides and the dtype.
nb::object allocate_as(nb::handle allocate, Array& array);

// A team's poll that lets Ctrl-C stop it, and reports the share done to `progress` unless that is None.
std::function<void(double)> look_for_signals(nb::handle progress = nb::handle(Py_None));

inline Team make_team(int threads, nb::handle progress = nb::handle(Py_None)) {
  return Team(threads, look_for_signals(progress));
}

}  // namespace pairkit
