// Some points, in the form that a measure reads.
#pragma once

#include "base/buffer.h"
#include "pairs/directions.h"
#include "pairs/matrix.h"
#include "pairs/traits.h"

namespace pairkit {

inline constexpr int kMaxSide = 1024;

// Arrays of T: in place where the tensor has them so, else converted copies. A measure of bits gets only their places.
template <class T>
class Points {
 public:
  explicit Points(Reading reading = Reading::kValues) : reading_(reading) {}

  PK_INLINE void load(const Matrix& matrix, int64_t first, int count, int64_t d) {
    if (reading_ == Reading::kValues && matrix.holds<T>())
      return point_at(matrix.row<T>(first), matrix.row_stride, count, d);
    load_indirectly(matrix, first, count, d);
  }

  void point_at(const T* first, int64_t stride, int count, int64_t d) {
    gapless_ = stride == d;
#pragma omp simd
    for (int i = 0; i < count; ++i) points_[i] = first + i * stride;
  }

  // The features of other points from `first` on.
  void point_into(const Points& whole, int64_t first, int count) {
    gapless_ = false;
    for (int i = 0; i < count; ++i) points_[i] = whole[i] + first;
  }

  // Point i is the first row of locate(i). They are rows of one tensor.
  template <class Locate>
  void load_each(Locate locate, int count, int64_t d, int64_t ahead = 0) {
    gapless_ = false;
    like_ = locate(0);
    for (int i = 0; i < count; ++i) points_[i] = reinterpret_cast<const T*>(locate(i).data);
    if (!are_bits() && (reading_ == Reading::kDirections || !like_.holds<T>())) copy_each(count, d, ahead);
  }

  const T* operator[](int i) const { return points_[i]; }
  const T* const* data() const { return points_; }
  // Whether the points form one array.
  bool gapless() const { return gapless_; }

  bool are_bits() const { return reading_ == Reading::kTruths || reading_ == Reading::kBytes; }
  // Of bits: the row as the tensor has it.
  Matrix stored(int i) const {
    return {reinterpret_cast<char*>(const_cast<T*>(points_[i])), like_.dtype, 0, like_.column_stride};
  }
  // Of directions.
  const Shrinkage<T>& shrinkage(int i) const { return shrinkages_.data()[i]; }

 private:
  static constexpr int64_t kStreamAhead = 4096;

  __attribute__((noinline)) void load_indirectly(const Matrix& matrix, int64_t first, int count, int64_t d) {
    if (reading_ != Reading::kValues) {
      return load_each([&](int i) { return matrix.from(first + i, 0); }, count, d, kStreamAhead);
    }
    T* copies = copies_.reserve(count * d);
    if (matrix.row_stride == d * matrix.column_stride) {
      matrix.read(first, 0, count * d, copies);
    } else {
      for (int i = 0; i < count; ++i) matrix.read(first + i, 0, d, copies + i * d);
    }
    point_at(copies, d, count, d);
  }

  __attribute__((noinline)) void copy_each(int count, int64_t d, int64_t ahead) {
    const int64_t stride = round_up(d, kLanes<T>);
    T* copy = copies_.reserve(count * stride);
    Shrinkage<T>* shrinkages = reading_ == Reading::kDirections ? shrinkages_.reserve(count) : nullptr;
    const char* previous = nullptr;
    for (int i = 0; i < count; ++i) {
      const Matrix point = stored(i);
      // Listed pairs repeat their query.
      if (std::exchange(previous, point.data) == point.data) {
        points_[i] = points_[i - 1];
        if (shrinkages) shrinkages[i] = shrinkages[i - 1];
        continue;
      }
      if (!point.holds<T>()) point.read(0, 0, d, copy);
      if (shrinkages) shrinkages[i] = write_direction(point.holds<T>() ? points_[i] : copy, d, ahead, copy);
      points_[i] = std::exchange(copy, copy + stride);
    }
  }

  Reading reading_;
  const T* points_[kMaxSide];
  Matrix like_{};
  Buffer<T> copies_;
  Buffer<Shrinkage<T>> shrinkages_;
  bool gapless_ = false;
};

// Feature k and the rest of its vector, with 0 past the last.
template <class T>
PK_INLINE Vec<T> load_features(const T* point, int64_t k, int64_t d) {
  return k + kLanes<T> <= d ? load(point + k) : k < d ? load_first(point + k, int(d - k)) : Vec<T>{};
}

// The median of medians of `Count` points, a power of 3, from feature k on. An outlier would ruin a mean, and NaN or
// inf must not get in.
template <int Count, class T, class Point>
PK_INLINE Vec<T> robust_centre(Point point, int64_t k, int64_t d) {
  Vec<T> sample[Count];
  for (int i = 0; i < Count; ++i) sample[i] = load_features<T>(point(i), k, d);
  for (int count = Count / 3; count > 0; count /= 3) {
    for (int i = 0; i < count; ++i) {
      const Vec<T> a = sample[i], b = sample[i + count], c = sample[i + 2 * count];
      sample[i] = greater(lesser(a, b), lesser(greater(a, b), c));
    }
  }
  return keep(magnitude(sample[0]) < kInfinity<T>, sample[0]);
}

}  // namespace pairkit
