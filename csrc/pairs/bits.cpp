#include "pairs/bits.h"

#include "base/bytes.h"
#include "pairs/reduce.h"

namespace pairkit {
namespace {

template <class Word>
PK_INLINE Word word_at(const uint8_t* row, int64_t number) {
  Word word;
  std::memcpy(&word, row + number * sizeof word, sizeof word);
  return word;
}

// Of up to 64 values.
template <class T>
uint64_t truths_of(const Matrix& row, int64_t first, int count) {
  T copy[64];
  const T* values = row.holds<T>() ? row.row<T>(0) + first : copy;
  if (!row.holds<T>()) row.read(0, first, count, copy);
  uint64_t bits = 0;
  for (int k = 0; k < count; k += kLanes<T>) bits |= uint64_t{lane_mask(load_features(values, k, count) != T(0))} << k;
  return bits;
}

PK_INLINE uint64_t truths_of_bytes(const uint8_t* values, int count) {
  uint64_t bits = 0;
  int k = 0;
  for (; k + kVectorBytes <= count; k += kVectorBytes) bits |= nonzero_bytes(load(values + k)) << k;
  for (; k + 8 <= count; k += 8) {
    bits |= nonzero_bytes(Bytes(Vec<uint64_t>{word_at<uint64_t>(values + k, 0)})) << k;
  }
  for (; k < count; ++k) bits |= uint64_t{values[k] != 0} << k;
  return bits;
}

// Whether the row is its own packing, but for the padding.
bool is_packed(const Matrix& row, Reading reading) {
  return row.dtype == Dtype::kBits ||
         (reading == Reading::kBytes && row.dtype == Dtype::kByte && row.column_stride == 1);
}

int64_t count_differing(const uint8_t* x, const uint8_t* y, int64_t bytes) {
  int64_t count = 0;
#pragma GCC unroll 4
  for (int64_t k = 0; k < bytes / 8; ++k) count += std::popcount(word_at<uint64_t>(x, k) ^ word_at<uint64_t>(y, k));
  return count;
}

// Lanes run across the columns.
template <bool Native, class T>
__attribute__((noinline)) void count_across(const Tile<T>& tile, const uint8_t* const* rows, const uint8_t* by_word,
                                            int64_t words, T* out) {
  using Word = std::make_unsigned_t<Lane<Bits<Vec<T>>>>;
  using Words = Vec<Word>;
  // A byte holds the counts of so many words.
  constexpr int kRun = 31;
  const int ld = tile.ld;
  tile.ahead.pace(ld / kLanes<T>);
  for (int c = 0; c < ld; c += kLanes<T>, by_word += words * kVectorBytes) {
    tile.ahead.step();
    int count = tile.rows;
    if (tile.crosses_diagonal()) count = int(std::clamp<int64_t>(c + kLanes<T> - tile.diagonal(0), 0, count));
    if (c >= tile.columns) count = 0;
    for (int r = count; r < tile.rows; ++r) store(out + r * ld + c, Vec<T>{});
    for_groups<4>(0, count, [&]<int Rows>(int first) __attribute__((always_inline)) {
      Words total[Rows] = {};
      for (int64_t begin = 0; begin < words; begin += kRun) {
        Bytes counts[Rows] = {};
        for (int64_t k = begin, end = std::min(begin + kRun, words); k < end; ++k) {
          const Words columns = Words(load(by_word + k * kVectorBytes));
          PK_UNROLL
          for (int r = 0; r < Rows; ++r)
            counts[r] += count_bits<Native>(Bytes(columns ^ word_at<Word>(rows[first + r], k)));
        }
        PK_UNROLL
        for (int r = 0; r < Rows; ++r) {
          Words sums = Words((Vec<uint16_t>(counts[r]) & 255) + (Vec<uint16_t>(counts[r]) >> 8));
          if constexpr (sizeof(Word) == 8) sums += sums >> 32;
          total[r] += (sums + (sums >> 16)) & 0xffff;
        }
      }
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        store(out + (first + r) * ld + c, __builtin_convertvector(Bits<Vec<T>>(total[r]), Vec<T>));
      }
    });
  }
}

}  // namespace

void pack_bits(const Matrix& row, Reading reading, int64_t d, uint8_t* to) {
  const int64_t bytes = packed_bytes(reading, d);
  if (reading == Reading::kBytes) {
    std::memset(to + bytes - 8, 0, 8);
    if (is_packed(row, reading)) return void(std::memcpy(to, row.data, d));
    for (int64_t k = 0; k < d; k += 64) {
      float values[64];
      const int count = int(std::min<int64_t>(d - k, 64));
      row.read(0, k, count, values);
      for (int i = 0; i < count; ++i) to[k + i] = values[i] > 0 && values[i] < 256 ? uint8_t(values[i]) : 0;
    }
    return;
  }
  const bool are_bytes = row.dtype == Dtype::kByte && row.column_stride == 1;
  for (int64_t k = 0; k < d; k += 64) {
    const int count = int(std::min<int64_t>(d - k, 64));
    const uint64_t bits = are_bytes                      ? truths_of_bytes(row.row<uint8_t>(0) + k, count)
                          : row.dtype == Dtype::kFloat64 ? truths_of<double>(row, k, count)
                                                         : truths_of<float>(row, k, count);
    std::memcpy(to + k / 8, &bits, sizeof bits);
  }
}

template <class T>
void BitCounter<T>::Side::load(const Points<T>& points, int count, Reading reading, int64_t d) {
  bytes_ = packed_bytes(reading, d), has_ones_ = false;
  const Matrix like = points.stored(0);
  const bool in_place = is_packed(like, reading) && (like.dtype == Dtype::kBits || d == bytes_);
  const uint8_t** rows = rows_.reserve(count);
  uint8_t* packed = in_place ? nullptr : packed_.reserve(count * bytes_);
  for (int i = 0; i < count; ++i) {
    const Matrix row = points.stored(i);
    if (in_place) {
      rows[i] = row.row<uint8_t>(0);
    } else if (i > 0 && row.data == points.stored(i - 1).data) {
      rows[i] = rows[i - 1];
    } else {
      pack_bits(row, reading, d, packed + i * bytes_);
      rows[i] = packed + i * bytes_;
    }
  }
}

template <class T>
const T* BitCounter<T>::Side::ones(int count, int ld) {
  if (std::exchange(has_ones_, true)) return ones_.data();
  T* ones = ones_.reserve(std::max(count, ld));
  for (int i = 0; i < count; ++i) {
    int64_t total = 0;
    for (int64_t k = 0; k < bytes_ / 8; ++k) total += std::popcount(word_at<uint64_t>(rows()[i], k));
    ones[i] = T(total);
  }
  std::fill(ones + count, ones + std::max(count, ld), ones[count - 1]);
  return ones;
}

template <class T>
void BitCounter<T>::count(Tile<T>& tile, T* differing) {
  const int64_t bytes = packed_bytes(reading_, tile.d),
                words = ceil_div(tile.d, (reading_ == Reading::kBytes ? 1 : 8) * sizeof(T));
  const bool is_across = tile.layout == Layout::kAcross;
  if (std::exchange(panel_, tile.panel) != tile.panel) {
    y_.load(tile.y, tile.columns, reading_, tile.d);
    uint8_t* to = is_across ? by_word_.reserve(tile.ld * bytes) : nullptr;
    for (int c = 0; c < tile.ld && is_across; ++c) {
      const uint8_t* column = y_.rows()[std::min(c, tile.columns - 1)];
      uint8_t* lane = to + c / kLanes<T> * words * kVectorBytes + c % kLanes<T> * sizeof(T);
      for (int64_t k = 0; k < words; ++k) std::memcpy(lane + k * kVectorBytes, column + k * sizeof(T), sizeof(T));
    }
  }
  x_.load(tile.x, tile.x_count(), reading_, tile.d);
  if (is_across) {
    const auto kernel = byte_instructions().counts_bits ? count_across<true, T> : count_across<false, T>;
    return kernel(tile, x_.rows(), by_word_.data(), words, differing);
  }
  for (int r = 0; r < tile.rows; ++r, differing += tile.ld) {
    for (int c = 0; c < tile.ld; c += kLanes<T>) store(differing + c, Vec<T>{});
    for (int c = 0; c < tile.columns; ++c) {
      differing[c] = T(count_differing(x_.rows()[tile.row_of(r, c)], y_.rows()[c], bytes));
    }
  }
}

template class BitCounter<float>;
template class BitCounter<double>;

}  // namespace pairkit
