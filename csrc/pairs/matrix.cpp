#include "pairs/matrix.h"

namespace pairkit {
namespace {

// The conversions are branch-free, so that the loops below vectorise. Narrowing rounds to nearest, ties to
// even.
PK_INLINE uint32_t pick(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -uint32_t(condition);
  return (yes & mask) | (no & ~mask);
}

struct BFloat16 {
  using Stored = uint16_t;
  static float widen(Stored bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static Stored narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return Stored(pick((bits & 0x7fffffff) > 0x7f800000, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float widen(Stored bits) {
    const uint32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + pick(size >= 0x7c00, 2 * kRebias, kRebias);
    const auto subnormal = std::bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
    return std::bit_cast<float>(pick(size < 0x400, subnormal, normal) | uint32_t(bits & 0x8000) << 16);
  }
  static Stored narrow(float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & 0x7fffffff;
    const uint32_t normal = std::min((size - kRebias + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00u);
    // Adding 1/2 rounds to a multiple of 2^-24, the spacing of the subnormals.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5f) & 0x7ff;
    const uint32_t number = pick(size < kRebias + (1 << 23), subnormal, normal);
    return Stored(pick(size > 0x7f800000, 0x7e00, number) | (bits >> 16 & 0x8000));
  }
};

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
