// One request from Python: the job, its operands, and the batch that they broadcast to.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "pairs/matrix.h"

namespace pairkit {

// Each has two dimensions of its own after the batch's. All but x1 are optional.
struct Operands {
  Array x1, x2;       // points; without x2, x1 is paired with itself
  Array weights;      // (1, d): multiplies each feature's term
  Array params;       // (terms, 3): scale, rate and shape of each kernel term
  Array left, right;  // whatever the sink needs

  std::array<Array*, 6> all() { return {&x1, &x2, &weights, &params, &left, &right}; }
};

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
      const int64_t stride = i < array.dims - 2 && array.size(-3 - i) != 1 ? array.stride(-3 - i) : 0;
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

struct Call {
  std::string_view sink, measure;
  std::vector<int> terms;  // the kernel's, as TermKind; none for a plain distance
  double p, option;        // what `option` means is up to the sink
  Operands in;
  // Forward fills `result`. Backward fills those `gradients` that are present, and may be given the result.
  Array result, upstream;
  Operands gradients;
  Batch batch;

  bool backward() const { return bool(upstream); }
  bool symmetric() const { return !in.x2; }
  const Array& x2() const { return in.x2 ? in.x2 : in.x1; }
  int64_t n() const { return in.x1.size(-2); }
  int64_t m() const { return x2().size(-2); }
  int64_t d() const { return in.x1.size(-1); }

  // Sinks state their shapes through these, so that no kernel reads or writes out of bounds.
  static void expect(const Array& array, int64_t rows, int64_t columns) {
    require(array.dims >= 2 && array.size(-2) == rows && array.size(-1) == columns, "an operand has the wrong shape");
  }
  void expect_result(int64_t rows, int64_t columns) const {
    for (const Array* array : {&result, &upstream}) {
      if (!*array) continue;
      expect(*array, rows, columns);
      require(!batch.shares(*array), "the result has the wrong batch shape");
    }
  }
};

}  // namespace pairkit
