// Arrays of sums that keep each addition's rounding error.
#pragma once

#include "base/buffer.h"
#include "pairs/ahead.h"
#include "pairs/matrix.h"

namespace pairkit {

template <class T>
PK_INLINE void add_compensated_at(T* sums, T* carries, Vec<T> term) {
  Vec<T> sum = load(sums), carry = load(carries);
  add_compensated(sum, carry, term);
  store(sums, sum);
  store(carries, carry);
}

// Sums that one thread has to itself.
template <class T>
class CompensatedArray {
 public:
  void reset(int64_t size) {
    const int64_t padded = size + kLanes<T>;
    sums_ = buffer_.zeroed(2 * padded);
    carries_ = sums_ + padded;
  }
  void drop() { sums_ = nullptr; }
  // Null before reset() and after drop().
  T* sums() const { return sums_; }

  void announce(int64_t first, int64_t count, Ahead& ahead) const {
    for (const T* array : {sums_, carries_}) ahead.add(reinterpret_cast<const char*>(array + first), count * sizeof(T));
  }

  // It may add 0 to the rest of the last vector.
  void add(int64_t first, const T* terms, int64_t count) {
    T *sums = sums_ + first, *carries = carries_ + first;
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) add_compensated_at(sums + i, carries + i, load(terms + i));
    if (i < count) add_compensated_at(sums + i, carries + i, load_first(terms + i, int(count - i)));
  }

 private:
  Buffer<T> buffer_;
  T *sums_ = nullptr, *carries_ = nullptr;
};

// Sums that threads share by ranges, and that take one array beside their output. An output of type T holds the sums
// themselves. Any other holds the carries until the end, as bfloat16: a carry needs few digits. Float64 sums would
// take four times an output of halves, so they are cut to 48 bits, of which it holds the last 16.
template <class T>
class InPlaceArray {
 public:
  InPlaceArray(const Matrix& out, T* beside) : out_{out.data, out.dtype, 0, 1}, beside_(beside) {}

  // The bytes beside each element of such an output.
  static int beside_bytes(Dtype dtype) { return is_cut(dtype) ? 4 : sizeof(T); }

  void clear(int64_t first, int64_t count) {
    const int bytes = beside_bytes(out_.dtype);
    std::memset(reinterpret_cast<char*>(beside_) + first * bytes, 0, count * bytes);
    std::memset(out_.at(0, first), 0, count * item_size(out_.dtype));
  }

  void announce(int64_t first, int64_t count, Ahead& ahead) const {
    const int bytes = beside_bytes(out_.dtype);
    ahead.add(reinterpret_cast<char*>(beside_) + first * bytes, count * bytes);
    ahead.add(out_.at(0, first), count * item_size(out_.dtype));
  }

  // It touches no other element.
  void add(int64_t first, const T* terms, int64_t count) {
    if (is_cut(out_.dtype)) return add_cut(first, terms, count);
    T* beside = beside_ + first;
    if (out_.holds<T>()) return add_exactly(out_.row<T>(0) + first, beside, terms, count);
    if constexpr (std::is_same_v<T, double>) {
      // These have 29 bits more than their output, which is more than a carry would save.
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) beside[i] += terms[i];
    } else {
      const Matrix stored{out_.data, Dtype::kBFloat16, 0, 1};
      T carries[kPiece];
      for (int64_t i = 0; i < count; i += kPiece) {
        const int64_t piece = std::min(kPiece, count - i);
        stored.read(0, first + i, piece, carries);
        add_exactly(beside + i, carries, terms + i, piece);
        stored.write(0, first + i, piece, carries);
      }
    }
  }

  // Whether the output still needs finish(), once all additions are done.
  bool converts() const { return !out_.holds<T>(); }
  void finish(int64_t first, int64_t count) {
    if (!is_cut(out_.dtype)) return out_.write(0, first, count, beside_ + first);
    double sums[kPiece];
    for (const int64_t end = first + count; first < end; first += kPiece) {
      const int64_t piece = std::min(kPiece, end - first);
      for (int64_t i = 0; i < piece; ++i) sums[i] = joined(heads()[first + i], tails()[first + i]);
      out_.write(0, first, piece, sums);
    }
  }

 private:
  static constexpr int64_t kPiece = 512;

  static bool is_cut(Dtype dtype) { return std::is_same_v<T, double> && item_size(dtype) == 2; }
  uint32_t* heads() const { return reinterpret_cast<uint32_t*>(beside_); }
  uint16_t* tails() const { return reinterpret_cast<uint16_t*>(out_.data); }
  static double joined(uint64_t head, uint64_t tail) { return std::bit_cast<double>(head << 32 | tail << 16); }

  // That leaves 26 bits more than the output has.
  void add_cut(int64_t first, const T* terms, int64_t count) {
    uint32_t* head = heads() + first;
    uint16_t* tail = tails() + first;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const double sum = joined(head[i], tail[i]) + terms[i];
      // Rounding up could turn a NaN into 0.
      const uint64_t bits = std::bit_cast<uint64_t>(sum) + (uint64_t{sum == sum} << 15);
      head[i] = uint32_t(bits >> 32), tail[i] = uint16_t(bits >> 16);
    }
  }

  static void add_exactly(T* sums, T* carries, const T* terms, int64_t count) {
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) add_compensated_at(sums + i, carries + i, load(terms + i));
    for (; i < count; ++i) {
      const T corrected = terms[i] - carries[i], next = sums[i] + corrected, carry = (next - sums[i]) - corrected;
      sums[i] = next, carries[i] = std::abs(carry) < kInfinity<T> ? carry : 0;
    }
  }

  Matrix out_;
  T* beside_;
};

}  // namespace pairkit
