// The dimensions before each tensor's last two, broadcast together.
#pragma once

#include "pairs/matrix.h"

namespace pairkit {

class Batch {
 public:
  // Broadcasts the batch with the array's.
  void include(const Array& array) {
    for (int i = 0; i < array.dims - 2; ++i) {
      if (i == dims_) sizes_[dims_++] = 1;
      const int64_t size = array.size(-3 - i);
      require(size == 1 || sizes_[i] == 1 || size == sizes_[i], "batch shapes do not broadcast");
      if (size != 1) sizes_[i] = size;
    }
  }

  int64_t entries() const {
    int64_t count = 1;
    for (int i = 0; i < dims_; ++i) count *= sizes_[i];
    return count;
  }

  // Dimensions are numbered from the innermost.
  int dims() const { return dims_; }
  int64_t size(int dim) const { return sizes_[dim]; }
  // Whether entries that differ in this dimension use different parts of the array.
  static bool varies(const Array& array, int dim) { return dim < array.dims - 2 && array.size(-3 - dim) != 1; }

  // Whether several entries use the same part of the array.
  bool shares(const Array& array) const { return array.elements() != entries() * array.size(-2) * array.size(-1); }

  // In elements.
  int64_t offset(const Array& array, int64_t entry) const {
    int64_t offset = 0;
    for (int i = 0; i < array.dims - 2 && entry > 0; ++i) {
      const bool last = i + 1 == dims_;
      if (array.size(-3 - i) != 1) offset += (last ? entry : entry % sizes_[i]) * array.stride(-3 - i);
      entry = last ? 0 : entry / sizes_[i];
    }
    return offset;
  }

  Matrix matrix(const Array& array, int64_t entry) const {
    return {array.data + offset(array, entry) * item_size(array.dtype), array.dtype, array.stride(-2),
            array.size(-1) == 1 ? 1 : array.stride(-1)};
  }

  // Runs of `length` entries, the first of which starts at entry 0, lie evenly in an array.
  struct Spacing {
    int64_t length = 1, stride = 0;
  };
  Spacing spacing(const Array& array) const {
    Spacing run;
    for (int i = 0; i < dims_; ++i) {
      if (sizes_[i] == 1) continue;
      const int64_t stride = varies(array, i) ? array.stride(-3 - i) : 0;
      if (run.length == 1) run.stride = stride;
      if (stride != run.stride * run.length) break;
      run.length *= sizes_[i];
    }
    return run;
  }

 private:
  int dims_ = 0;
  int64_t sizes_[Array::kMaxDims];  // innermost first
};

}  // namespace pairkit
