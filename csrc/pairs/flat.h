// A tensor's elements by their number in row-major order, whatever its strides.
#pragma once

#include "pairs/matrix.h"

namespace pairkit {

class Flat {
 public:
  explicit Flat(const Array& array) : array_(array) {
    for (int dim = array.dims - 1; dim >= 0; --dim) {
      if (array.shape[dim] == 1) continue;
      if (length_ == 1) stride_ = array.strides[dim];
      if (array.strides[dim] != stride_ * length_) break;
      length_ *= array.shape[dim];
    }
  }

  template <class T>
  void read(int64_t first, int64_t count, T* to) const {
    for (int64_t done = 0, run; done < count; done += run) {
      const int64_t number = first + done;
      run = std::min(count - done, length_ - (number < length_ ? number : number % length_));
      Matrix{array_.data + offset(number) * item_size(array_.dtype), array_.dtype, 0, stride_}.read(0, 0, run,
                                                                                                    to + done);
    }
  }

  template <class T>
  void gather(const int64_t* numbers, int count, T* to) const {
    if (array_.dtype == kDtypeOf<T>) {
      for (int i = 0; i < count; ++i) to[i] = array_.as<T>()[offset(numbers[i])];
    } else {
      for (int i = 0; i < count; ++i) read(numbers[i], 1, to + i);
    }
  }

 private:
  int64_t offset(int64_t number) const {
    if (number < length_) return number * stride_;
    int64_t offset = 0;
    for (int dim = array_.dims - 1; number > 0; --dim) {
      if (array_.shape[dim] == 1) continue;
      offset += number % array_.shape[dim] * array_.strides[dim];
      number /= array_.shape[dim];
    }
    return offset;
  }

  const Array& array_;
  // Runs of this length lie evenly.
  int64_t length_ = 1, stride_ = 1;
};

}  // namespace pairkit
