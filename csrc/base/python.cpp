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

  static nb::handle member(const char* text) { return nb::getattr(nb::module_::import_("torch"), text).release(); }

  nb::handle storage = name("untyped_storage"), nbytes = name("nbytes"), storage_offset = name("storage_offset");
  nb::handle is_neg = name("is_neg"), cpu = name("cpu"), is_autocast_enabled = member("is_autocast_enabled");
  nb::handle tensor_type = member("Tensor"), parameter_type = nb::getattr(member("nn"), "Parameter").release();
  // In the order of Dtype.
  nb::handle dtypes[5] = {member("float16"), member("bfloat16"), member("float32"), member("float64"), member("int64")};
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

bool is_on_cpu(const dlpack::Tensor& tensor) {
  return tensor.device == dlpack::kCpu || tensor.device == dlpack::kPinnedCpu;
}

void view(const dlpack::Tensor& described, Array& array) {
  array.dtype = dtype_of(described);
  array.dims = described.dims;
  for (int dim = 0; dim < array.dims; ++dim)
    array.shape[dim] = described.shape[dim], array.strides[dim] = described.strides[dim];
  array.data = described.data + described.byte_offset;
}

void read_layout(nb::handle tensor, Array& array) {
  require(nb::isinstance(tensor, torch->tensor_type), "the native kernels take tensors only");
  dlpack::Tensor described;
  if (torch->exchange->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
  require(is_on_cpu(described), "the native kernels take CPU tensors only");
  require(described.dims <= Array::kMaxDims, "tensors may have at most 64 dimensions");
  view(described, array);
  require(described.data || array.elements() == 0, "a tensor has no memory: its storage was freed");
}

// Sharded training shrinks storages under live tensors.
bool fits_storage(nb::handle tensor, const Array& array) {
  int64_t last = nb::cast<int64_t>(tensor.attr(torch->storage_offset)());
  for (int dim = 0; dim < array.dims; ++dim) last += (array.shape[dim] - 1) * array.strides[dim];
  return last < nb::cast<int64_t>(tensor.attr(torch->storage)().attr(torch->nbytes)()) / item_size(array.dtype);
}

nb::object tuple_of(const int64_t* numbers, int count) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  if (!tuple) throw nb::python_error();
  for (int i = 0; i < count; ++i) PyTuple_SetItem(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  return tuple;
}

}  // namespace

void look_up_torch() { torch = new Torch; }

Array read_tensor(nb::handle tensor) {
  Array array;
  if (tensor.is_none()) return array;
  read_layout(tensor, array);
  require(array.elements() == 0 || fits_storage(tensor, array),
          "a tensor is larger than its storage, which was resized");
  return array;
}

bool read_plain(nb::handle argument, Array& array) {
  if (!argument.type().is(torch->tensor_type) && !argument.type().is(torch->parameter_type)) return false;
  dlpack::Tensor described;
  // Torch describes no sparse, nested or meta tensor.
  if (torch->exchange->describe(argument.ptr(), &described) != 0) return PyErr_Clear(), false;
  const bool is_float =
      (described.code == dlpack::kFloat || described.code == dlpack::kBrainFloat) && described.bits >= 16;
  if (!is_float || !is_on_cpu(described) || !described.data || described.dims > Array::kMaxDims / 2) return false;
  view(described, array);
  return 0 < array.elements() && array.elements() < int64_t{1} << 31 && argument.attr(torch->is_neg)().is(Py_False) &&
         fits_storage(argument, array);
}

bool is_widened(Dtype dtype) { return item_size(dtype) == 2 && torch->is_autocast_enabled(torch->cpu).is(Py_True); }

nb::object allocate_as(nb::handle allocate, Array& array) {
  int64_t stride = 1;
  for (int dim = array.dims - 1; dim >= 0; --dim) {
    array.strides[dim] = stride;
    require(!__builtin_mul_overflow(stride, array.shape[dim], &stride), "the result has too many elements");
  }
  nb::object tensor =
      allocate(tuple_of(array.shape, array.dims), tuple_of(array.strides, array.dims), torch->dtypes[int(array.dtype)]);
  array = read_output(tensor);
  return tensor;
}

Array read_output(nb::handle tensor) {
  Array array;
  if (tensor.is_none()) return array;
  read_layout(tensor, array);
  require(array.contiguous(), "an output must be contiguous");
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(array.data), array.elements() * item_size(array.dtype));
  return array;
}

std::function<void(double)> look_for_signals(nb::handle progress) {
  return [progress](double share) {
    nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!progress.is_none()) progress(share);
  };
}

}  // namespace pairkit
