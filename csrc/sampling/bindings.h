#pragma once

#include "base/python.h"

namespace pairkit {

void bind_sampling(nb::module_& module);

}  // namespace pairkit
