#include "pairs/matrix.h"

#include "base/halves.h"

namespace pairkit {
namespace {

template <class S>
struct Native {
  using Stored = S;
  static S widen(S value) { return value; }
  template <class T>
  static S narrow(T value) {
    return S(value);
  }
};

// Calls body(format, i, i * stride) for each i, with a loop of its own for the unit stride.
template <class Body>
PK_INLINE void for_each_element(Dtype dtype, int64_t stride, int64_t count, Body body) {
  const auto loop = [&](auto format) {
    if (stride == 1) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) body(format, i, i);
    } else {
      for (int64_t i = 0; i < count; ++i) body(format, i, i * stride);
    }
  };
  switch (dtype) {
    case Dtype::kFloat16:
      return loop(Float16{});
    case Dtype::kBFloat16:
      return loop(BFloat16{});
    case Dtype::kFloat32:
      return loop(Native<float>{});
    case Dtype::kFloat64:
      return loop(Native<double>{});
    case Dtype::kInt64:
      return loop(Native<int64_t>{});
    case Dtype::kByte:
      return loop(Native<uint8_t>{});
    case Dtype::kBits:
      refuse("packed bits are not numbers");
  }
}

}  // namespace

template <class T>
void read_converted(const char* from, Dtype dtype, int64_t stride, int64_t count, T* to) {
  for_each_element(dtype, stride, count, [=]<class Format>(Format, int64_t i, int64_t at) {
    to[i] = T(Format::widen(reinterpret_cast<const typename Format::Stored*>(from)[at]));
  });
}

template <class T>
void write_converted(const T* from, int64_t count, char* to, Dtype dtype, int64_t stride) {
  for_each_element(dtype, stride, count, [=]<class Format>(Format, int64_t i, int64_t at) {
    reinterpret_cast<typename Format::Stored*>(to)[at] = Format::narrow(from[i]);
  });
}

template <class T>
void transpose_block(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to, int64_t to_stride) {
  copy_transposed<T>(lines(from, from_stride), rows, columns, lines(to, to_stride));
}

template void transpose_block(const float*, int64_t, int64_t, int64_t, float*, int64_t);
template void transpose_block(const double*, int64_t, int64_t, int64_t, double*, int64_t);
template void read_converted(const char*, Dtype, int64_t, int64_t, float*);
template void read_converted(const char*, Dtype, int64_t, int64_t, double*);
template void write_converted(const float*, int64_t, char*, Dtype, int64_t);
template void write_converted(const double*, int64_t, char*, Dtype, int64_t);

}  // namespace pairkit
