// One batch entry of a tensor, and the conversions between its dtype and the type that is computed in.
#pragma once

#include <bit>

#include "base/array.h"
#include "base/simd.h"

namespace pairkit {

template <class T>
static constexpr Dtype kDtypeOf = std::is_same_v<T, float> ? Dtype::kFloat32 : Dtype::kFloat64;

// Both convert `count` elements that lie `stride` elements apart in the tensor.
template <class T>
void read_converted(const char* from, Dtype dtype, int64_t stride, int64_t count, T* to);
template <class T>
void write_converted(const T* from, int64_t count, char* to, Dtype dtype, int64_t stride);

// Inline because runs are short, and memcpy's set-up shows.
template <class T>
PK_INLINE void copy_run(const T* from, int64_t count, T* to) {
  constexpr int lanes = kLanes<T>;
  if (count < lanes) {
    PK_UNROLL
    for (int i = 0; i < lanes - 1; ++i) {
      if (i < count) to[i] = from[i];
    }
    return;
  }
  for (int64_t i = 0; i + lanes < count; i += lanes) store(to + i, load(from + i));
  store(to + count - lanes, load(from + count - lanes));
}

struct Matrix {
  char* data;
  Dtype dtype;
  int64_t row_stride, column_stride;

  char* at(int64_t row, int64_t column) const {
    return data + (row * row_stride + column * column_stride) * item_size(dtype);
  }
  Matrix from(int64_t row, int64_t column) const { return {at(row, column), dtype, row_stride, column_stride}; }
  Matrix transposed() const { return {data, dtype, column_stride, row_stride}; }

  // Whether a row can be used in place as an array of T.
  template <class T>
  bool holds() const {
    return dtype == kDtypeOf<T> && column_stride == 1;
  }
  template <class T>
  T* row(int64_t row) const {
    return reinterpret_cast<T*>(data) + row * row_stride;
  }

  template <class T>
  void read(int64_t row, int64_t column, int64_t count, T* to) const {
    if (holds<T>()) return copy_run(this->row<T>(row) + column, count, to);
    read_converted(at(row, column), dtype, column_stride, count, to);
  }
  template <class T>
  void write(int64_t row, int64_t column, int64_t count, const T* from) const {
    if (holds<T>()) return copy_run(from, count, this->row<T>(row) + column);
    write_converted(from, count, at(row, column), dtype, column_stride);
  }
};

// to(c)[r] = from(r)[c], where both arguments map a line's number to its address.
template <class T, class From, class To>
PK_INLINE void copy_transposed(From from, int64_t rows, int64_t columns, To to) {
  constexpr int lanes = kLanes<T>;
  if (rows < lanes) {
    for (int64_t r = 0; r < rows; ++r) {
      const T* line = from(r);
      for (int64_t c = 0; c < columns; ++c) to(c)[r] = line[c];
    }
    return;
  }
  if (columns < lanes) {
    for (int64_t c = 0; c < columns; ++c) {
      T* line = to(c);
      for (int64_t r = 0; r < rows; ++r) line[r] = from(r)[c];
    }
    return;
  }
  // The last block on each side overlaps the one before, so that none is partial.
  for (int64_t next_c = 0; next_c < columns; next_c += lanes) {
    const int64_t c = std::min(next_c, columns - lanes);
    for (int64_t next_r = 0; next_r < rows; next_r += lanes) {
      const int64_t r = std::min(next_r, rows - lanes);
      Vec<T> block[lanes];
      PK_UNROLL
      for (int i = 0; i < lanes; ++i) block[i] = load<T>(from(r + i) + c);
      transpose(block);
      PK_UNROLL
      for (int i = 0; i < lanes; ++i) store<T>(to(c + i) + r, block[i]);
    }
  }
}

// The lines of a row-major block, for copy_transposed.
template <class T>
auto lines(T* first, int64_t stride) {
  return [=](int64_t line) { return first + line * stride; };
}

// copy_transposed() between two such blocks, compiled only once.
template <class T>
void transpose_block(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to, int64_t to_stride);

}  // namespace pairkit
