// Points rounded to one signed byte a feature, with what bounds the error of their products. "Why the screen is
// exact" in docs/accuracy.md has the proof, whose names the comments use.
#pragma once

#include "base/bytes.h"
#include "pairs/bands.h"
#include "pairs/search/distinct.h"

namespace pairkit {

// Sums of 32 bits hold any product of this width.
inline constexpr int64_t kWidestRounded = 1 << 15;
// The features whose products are added in 16 bits. Longer chunks would leave fewer digits, and shorter ones cost time.
inline constexpr int64_t kHalvesChunk = 64;
// The rows of a register tile.
inline constexpr int kDigitRows = 6;

// A vector of floats from place k on, where read(k) gives a vector of T.
template <class T, class Read>
PK_INLINE Vec<float> as_floats(int64_t k, Read read) {
  if constexpr (std::is_same_v<T, float>) {
    return read(k);
  } else {
    using Half = Vec<float, kVectorBytes / 2>;
    return []<size_t... I>(Half a, Half b, std::index_sequence<I...>) { return __builtin_shufflevector(a, b, I...); }(
               __builtin_convertvector(read(k), Half), __builtin_convertvector(read(k + kLanes<T>), Half),
               std::make_index_sequence<kLanes<float>>());
  }
}

// A key is at least  q.least + r.least - (q.step r.step I + q.error r.length + q.length r.error),  for a query q, a row
// r and the product I of their digits. It is at most that plus  q.slack + r.slack + 2 (q.error r.length + q.length
// r.error). A point with NaN has `least` NaN, and one that is too large has -inf.
struct Rounded {
  float step, error, length, least, slack;
};

// What is subtracted from each point, so that an offset costs no digits. It is padded with 0.
template <class T>
struct Centre {
  Buffer<T> point;
  float length = 0;

  void choose(const Distinct& rows, const Matrix& matrix, Reading reading, int64_t d);
};

// Rows of digits, each plus kByteOffset. A register tile may read past the last.
struct Digits {
  Buffer<uint8_t> bytes;
  Buffer<Rounded> facts;

  static int64_t stride(int64_t d) { return round_up(d, 4); }
  static int64_t size(int64_t rows, int64_t d) { return rows * (stride(d) + int64_t{sizeof(Rounded)}); }
  void reserve(int64_t rows, int64_t d);
};

// One shard's scratch for rounding.
template <class T>
class Rounder {
 public:
  Rounder(const MeasureTraits& traits, int64_t d) : is_product_(traits.is_product), d_(d), points_(traits.reading) {}

  // `scales` may be null.
  void begin(const Centre<T>& centre, const T* scales) { centre_ = &centre, scales_ = scales; }

  int64_t steps() const { return 2 * ceil_div(d_, kHalvesChunk); }
  // Of the rows of a band, from place `to_first` of `to` on. Each takes that many steps of `ahead`.
  void round_rows(const Distinct& rows, const Matrix& matrix, Band band, Digits& to, int64_t to_first, Ahead& ahead);
  // Of at most a vector of them. Their digits have no offset.
  void round_queries(const Distinct& queries, const Matrix& matrix, Band band, uint8_t* digits, Rounded* facts);

 private:
  // Of at most a vector of points, whose steps are found together. `least` is the squared length, unless `step` is 0.
  template <bool IsQuery>
  void round(int count, const T* centre, uint8_t* digits, Rounded* facts, Ahead& ahead);

  const bool is_product_;
  const int64_t d_;
  const Centre<T>* centre_ = nullptr;
  const T* scales_ = nullptr;
  Points<T> points_;
  Buffer<float> centred_;
  Buffer<T> origin_;
};

}  // namespace pairkit
