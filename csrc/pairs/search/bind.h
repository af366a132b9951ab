#pragma once

#include "base/python.h"

namespace pairkit {

void bind_search(nb::module_& module);

}  // namespace pairkit
