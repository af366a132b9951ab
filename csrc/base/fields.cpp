#include "base/fields.h"

#include <nanobind/stl/string_view.h>

#include <iterator>

#include "base/python.h"

namespace pairkit {
namespace {

// Making a string costs several times as much as looking up an attribute. Each is kept until another takes its slot.
nb::object interned(FieldName name) {
  static struct {
    const char* text;
    PyObject* string;
  } slots[1024];
  auto& slot = slots[reinterpret_cast<uintptr_t>(name.text) % std::size(slots)];
  if (slot.text != name.text) {
    PyObject* string = PyUnicode_InternFromString(name.text);
    if (!string) throw nb::python_error();
    Py_XDECREF(slot.string);
    slot = {name.text, string};
  }
  return nb::borrow(slot.string);
}

nb::object field_of(nb::handle record, FieldName field) { return nb::getattr(record, interned(field)); }

}  // namespace

Fields::~Fields() { Py_DECREF(record_); }

Fields::operator bool() const { return record_ != Py_None; }

std::string_view Fields::name() const { return nb::cast<std::string_view>(field_of(record_, "name")); }

bool Fields::flag(FieldName field) const { return bool(nb::bool_(field_of(record_, field))); }

int64_t Fields::integer(FieldName field) const { return nb::cast<int64_t>(field_of(record_, field)); }

double Fields::number(FieldName field) const { return nb::cast<double>(field_of(record_, field)); }

Array Fields::tensor(FieldName field) const { return read_tensor(field_of(record_, field)); }

Fields Fields::record(FieldName field) const { return Fields(field_of(record_, field).release().ptr()); }

void* Fields::pointer(FieldName field, const char* capsule) const {
  const nb::object held = field_of(record_, field);
  if (held.is_none()) return nullptr;
  void* pointer = PyCapsule_GetPointer(held.ptr(), capsule);
  if (!pointer) throw nb::python_error();
  return pointer;
}

int Fields::size() const { return int(nb::len(record_)); }

Fields Fields::operator[](int index) const { return Fields(nb::object(nb::handle(record_)[index]).release().ptr()); }

Array Outputs::take(FieldName name) {
  PyObject* tensor = dict_ ? PyDict_GetItem(dict_, interned(name).ptr()) : nullptr;
  taken_ += tensor != nullptr;
  return read_output(tensor ? tensor : Py_None);
}

bool Outputs::all_taken() const { return !dict_ || PyDict_Size(dict_) == taken_; }

}  // namespace pairkit
