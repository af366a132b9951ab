#include "base/python.h"

#include <algorithm>
#include <utility>

#include "base/pages.h"

namespace pairkit {
namespace {

// Looked up once, and never released: they must outlive the interpreter's shutdown.
struct Torch {
  static nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }
  static nb::handle member(const char* text) { return nb::object(nb::module_::import_("torch").attr(text)).release(); }

  nb::handle shape = name("shape"), stride = name("stride"), dtype = name("dtype"), is_cpu = name("is_cpu"),
             data_ptr = name("data_ptr"), storage = name("untyped_storage"), nbytes = name("nbytes"),
             storage_offset = name("storage_offset");
  std::pair<nb::handle, Dtype> dtypes[5] = {{member("float32"), Dtype::kFloat32},
                                            {member("float64"), Dtype::kFloat64},
                                            {member("float16"), Dtype::kFloat16},
                                            {member("bfloat16"), Dtype::kBFloat16},
                                            {member("int64"), Dtype::kInt64}};
};

const Torch* torch;

void read_layout(nb::handle tensor, Array& array) {
  const nb::object dtype = tensor.attr(torch->dtype);
  const auto* known = std::ranges::find_if(torch->dtypes, [&](auto& entry) { return entry.first.is(dtype); });
  require(known != std::end(torch->dtypes), "the native kernels do not take this dtype");
  require(tensor.attr(torch->is_cpu).is(nb::handle(Py_True)), "the native kernels take CPU tensors only");
  const auto shape = nb::cast<nb::tuple>(tensor.attr(torch->shape));
  const auto strides = nb::cast<nb::tuple>(tensor.attr(torch->stride)());
  require(shape.size() <= Array::kMaxDims, "tensors may have at most 64 dimensions");
  array.dtype = known->second;
  array.dims = int(shape.size());
  for (int dim = 0; dim < array.dims; ++dim) {
    array.shape[dim] = nb::cast<int64_t>(shape[dim]);
    array.strides[dim] = nb::cast<int64_t>(strides[dim]);
  }
  array.data = reinterpret_cast<char*>(nb::cast<uintptr_t>(tensor.attr(torch->data_ptr)()));
  require(array.data || array.elements() == 0, "a tensor has no memory: its storage was freed");
}

}  // namespace

void look_up_torch() { torch = new Torch; }

Array read_tensor(nb::handle tensor) {
  Array array;
  if (tensor.is_none()) return array;
  read_layout(tensor, array);
  if (array.elements() == 0) return array;
  // Sharded training shrinks storages under live tensors.
  int64_t last = nb::cast<int64_t>(tensor.attr(torch->storage_offset)());
  for (int dim = 0; dim < array.dims; ++dim) last += (array.shape[dim] - 1) * array.strides[dim];
  const auto available = nb::cast<int64_t>(tensor.attr(torch->storage)().attr(torch->nbytes)());
  require(last < available / item_size(array.dtype), "a tensor is larger than its storage, which was resized");
  return array;
}

Array read_output(nb::handle tensor) {
  Array array;
  if (tensor.is_none()) return array;
  read_layout(tensor, array);
  require(array.contiguous(), "an output must be contiguous");
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(array.data), array.elements() * item_size(array.dtype));
  return array;
}

Team make_team(int threads, nb::handle progress) {
  return Team(std::max(threads, 1), [progress](double share) {
    nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!progress.is_none()) progress(share);
  });
}

}  // namespace pairkit
