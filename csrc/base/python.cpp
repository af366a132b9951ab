#include "base/python.h"

#include <algorithm>

#include "base/dlpack.h"
#include "base/pages.h"

namespace pairkit {
namespace {

const dlpack::Exchange* exchange_of(nb::handle tensor_type) {
  const nb::capsule capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  auto* exchange = static_cast<const dlpack::Exchange*>(capsule.data());
  while (exchange && exchange->major_version != dlpack::kMajorVersion) exchange = exchange->earlier;
  require(exchange && exchange->describe, "this torch does not offer version 1 of DLPack; upgrade pairkit");
  return exchange;
}

// Looked up once, and never released: they must outlive the interpreter's shutdown.
struct Torch {
  static nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }

  nb::handle storage = name("untyped_storage"), nbytes = name("nbytes"), storage_offset = name("storage_offset");
  nb::handle tensor_type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
  const dlpack::Exchange* exchange = exchange_of(tensor_type);
};

const Torch* torch;

Dtype dtype_of(const dlpack::Tensor& tensor) {
  if (tensor.code == dlpack::kFloat && tensor.bits == 32) return Dtype::kFloat32;
  if (tensor.code == dlpack::kFloat && tensor.bits == 64) return Dtype::kFloat64;
  if (tensor.code == dlpack::kFloat && tensor.bits == 16) return Dtype::kFloat16;
  if (tensor.code == dlpack::kBrainFloat && tensor.bits == 16) return Dtype::kBFloat16;
  if (tensor.code == dlpack::kInteger && tensor.bits == 64) return Dtype::kInt64;
  if ((tensor.code == dlpack::kUnsigned || tensor.code == dlpack::kBool) && tensor.bits == 8) return Dtype::kByte;
  refuse("the native kernels do not take this dtype");
}

void read_layout(nb::handle tensor, Array& array) {
  require(nb::isinstance(tensor, torch->tensor_type), "the native kernels take tensors only");
  dlpack::Tensor described;
  if (torch->exchange->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
  require(described.device == dlpack::kCpu || described.device == dlpack::kPinnedCpu,
          "the native kernels take CPU tensors only");
  require(described.dims <= Array::kMaxDims, "tensors may have at most 64 dimensions");
  array.dtype = dtype_of(described);
  array.dims = described.dims;
  std::copy_n(described.shape, array.dims, array.shape);
  std::copy_n(described.strides, array.dims, array.strides);
  require(described.data || array.elements() == 0, "a tensor has no memory: its storage was freed");
  array.data = described.data + described.byte_offset;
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
