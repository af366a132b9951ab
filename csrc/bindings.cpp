// The extension module. It is built once per instruction set, and named after it.
#include "sampling/bindings.h"

#include "base/pages.h"
#include "base/python.h"
#include "pairs/bind.h"

#define PK_MODULE(name, variable) NB_MODULE(name, variable)

PK_MODULE(PAIRKIT_ISA, module) {
  module.doc() = "pairkit's CPU kernels";
  pairkit::look_up_torch();
  module.def("borrow_threads", pairkit::Team::borrow_threads);
  module.def("ask_for_huge_pages", pairkit::ask_for_huge_pages);
  pairkit::bind_pairs(module);
  pairkit::bind_sampling(module);
}
