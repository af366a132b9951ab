// A borrowed, strided view of a tensor's memory.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace pairkit {

// kByte is bool or uint8. No tensor has kBits: truth values that a search has packed, whose strides count bytes.
enum class Dtype { kFloat16, kBFloat16, kFloat32, kFloat64, kInt64, kByte, kBits };

inline constexpr int kItemSizes[] = {2, 2, 4, 8, 8, 1, 1};
constexpr int item_size(Dtype dtype) { return kItemSizes[int(dtype)]; }

struct Array {
  static constexpr int kMaxDims = 64;

  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int dims = -1;  // -1 for an argument that was None
  int64_t shape[kMaxDims];
  int64_t strides[kMaxDims];  // in elements

  Array() = default;
  // Small calls would notice a copy of all the dimensions that are not in use.
  Array(const Array& other) { *this = other; }
  Array& operator=(const Array& other) {
    data = other.data, dtype = other.dtype, dims = other.dims;
    for (int dim = 0; dim < dims; ++dim) shape[dim] = other.shape[dim], strides[dim] = other.strides[dim];
    return *this;
  }

  // It has no memory or strides yet.
  Array(Dtype dtype, std::initializer_list<int64_t> sizes) : dtype(dtype), dims(0) {
    for (const int64_t size : sizes) shape[dims++] = size;
  }

  explicit operator bool() const { return dims >= 0; }
  // Negative dimensions count from the end, as in Python.
  int64_t size(int dim) const { return shape[dim < 0 ? dim + dims : dim]; }
  int64_t stride(int dim) const { return strides[dim < 0 ? dim + dims : dim]; }
  int64_t elements() const {
    int64_t count = 1;
    for (int dim = 0; dim < dims; ++dim) count *= shape[dim];
    return count;
  }
  // Whether only the memory differs.
  bool is_like(const Array& other) const {
    bool same = dims == other.dims && dtype == other.dtype;
    for (int dim = 0; dim < dims && same; ++dim)
      same = shape[dim] == other.shape[dim] && strides[dim] == other.strides[dim];
    return same;
  }
  bool contiguous() const {
    int64_t expected = 1;
    for (int dim = dims - 1; dim >= 0; expected *= shape[dim--]) {
      if (shape[dim] > 1 && strides[dim] != expected) return false;
    }
    return true;
  }
  // Counted from the end: insert(-1) appends a dimension of size 1, and remove(-1) takes the last away.
  void insert(int dim) {
    for (int i = dims++; i > dims + dim; --i) shape[i] = shape[i - 1], strides[i] = strides[i - 1];
    shape[dims + dim] = strides[dims + dim] = 1;
  }
  void remove(int dim) {
    for (int i = dims-- + dim; i < dims; ++i) shape[i] = shape[i + 1], strides[i] = strides[i + 1];
  }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

// Becomes a ValueError.
[[noreturn]] __attribute__((noinline, cold)) inline void refuse(const char* message) {
  throw std::invalid_argument(message);
}

inline void require(bool condition, const char* message) {
  if (!condition) refuse(message);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace pairkit
