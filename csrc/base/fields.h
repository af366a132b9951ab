// Python's records, as the code that knows nothing of Python reads them. All of it needs the GIL.
#pragma once

#include <string_view>

#include "base/array.h"

struct _object;  // PyObject

namespace pairkit {

// A literal, whose address then finds its interned string.
struct FieldName {
  consteval FieldName(const char* literal) : text(literal) {}
  const char* text;
};

class Fields {
 public:
  // Takes over a reference.
  explicit Fields(_object* record) : record_(record) {}
  Fields(const Fields&) = delete;
  ~Fields();

  // False for None.
  explicit operator bool() const;

  // Of the record's kind.
  std::string_view name() const;

  bool flag(FieldName field) const;
  int64_t integer(FieldName field) const;
  double number(FieldName field) const;
  // The record must keep the tensor alive. None gives an absent array.
  Array tensor(FieldName field) const;
  Fields record(FieldName field) const;
  // What a capsule of this name points at. None gives null.
  void* pointer(FieldName field, const char* capsule) const;

  // Of a tuple of records.
  int size() const;
  Fields operator[](int index) const;

 private:
  _object* record_;
};

// Fresh tensors to fill, by name.
class Outputs {
 public:
  // Borrows a dict, or null for none.
  explicit Outputs(_object* dict) : dict_(dict) {}

  // Absent if there is none of that name.
  Array take(FieldName name);
  bool all_taken() const;

 private:
  _object* dict_;
  int taken_ = 0;
};

}  // namespace pairkit
