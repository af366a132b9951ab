#include "pairs/search/digits.h"

#include "base/pages.h"

namespace pairkit {
namespace {

using Floats = Vec<float>;
constexpr int kFloats = kLanes<float>;

// Within these, no step of a bound overflows, and what underflows is far below its allowance for rounding.
constexpr float kLeastSquare = 0x1p-80f, kMostSquare = 0x1p100f, kFinestScale = 0x1p50f;

// δ: the share of the squared lengths that covers every rounding of a float.
float allowance(int64_t d) { return float(d + 64) * std::numeric_limits<float>::epsilon(); }

// Each lane with the one `Step` from it.
template <int Step>
PK_INLINE Floats plus_partner(Floats v) {
  return v + [&]<size_t... I>(std::index_sequence<I...>) {
    return __builtin_shufflevector(v, v, (I ^ Step)...);
  }(std::make_index_sequence<kFloats>());
}

// Each lane gets the total of the lanes whose products join its own in a sum of 16 bits.
template <int Step = 4>
PK_INLINE Floats totals_of_halves(Floats v) {
  if constexpr (Step < kFloats) return totals_of_halves<2 * Step>(plus_partner<Step>(v));
  return plus_partner<1>(v);
}

PK_INLINE float largest_lane(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) { return greater(a, b); });
}

}  // namespace

void Digits::reserve(int64_t rows, int64_t d) {
  std::memset(bytes.reserve((rows + kDigitRows) * stride(d)) + rows * stride(d), 0, kDigitRows * stride(d));
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(bytes.data()), rows * stride(d));
  std::fill_n(facts.reserve(rows + kDigitRows) + rows, kDigitRows, Rounded{});
}

template <class T>
void Centre<T>::choose(const Distinct& rows, const Matrix& matrix, Reading reading, int64_t d) {
  constexpr int kSample = 81;
  Points<T> sample(reading);
  sample.load_each([&](int i) { return matrix.from(rows[i * rows.size() / kSample], 0); }, kSample, d);
  T* to = point.zeroed(round_up(d, kHalvesChunk));
  for (int64_t k = 0; k < d; k += kLanes<T>) {
    store(to + k, robust_centre<kSample, T>([&](int i) { return sample[i]; }, k, d));
  }
  length = std::sqrt(float(squared_length(to, d)) + kLeastSquare);
}

template <class T>
template <bool IsQuery>
Rounded Rounder<T>::round(const T* centre, uint8_t* to) {
  const int64_t d = d_, padded = round_up(d, 4 * kFloats);
  const T *point = point_[0], *scales = scales_;
  float* centred = centred_.reserve(round_up(d, kHalvesChunk));
  Floats squares{}, largest{}, longest_half{}, largest_pair{};
  const auto chunk = [&](int64_t begin, int count, auto fetch) __attribute__((always_inline)) {
    Floats sums[2] = {};
    PK_UNROLL
    for (int i = 0; i < count; ++i) {
      const Floats z = as_floats<T>(begin + i * kFloats, [&](int64_t k) {
        const Vec<T> difference = fetch(k) - load(centre + k);
        return scales ? difference * load(scales + k) : difference;
      });
      store(centred + begin + i * kFloats, z);
      sums[i % 2] = mul_add(z, z, sums[i % 2]);
      largest = greater(magnitude(z), largest);
      if constexpr (IsQuery) largest_pair = greater(plus_partner<1>(magnitude(z)), largest_pair);
    }
    squares += sums[0] + sums[1];
    longest_half = greater(totals_of_halves(sums[0] + sums[1]), longest_half);
  };
  int64_t k = 0;
  for (; k + kHalvesChunk <= d; k += kHalvesChunk)
    chunk(k, kHalvesChunk / kFloats, [&](int64_t at) { return load(point + at); });
  if (k < d) chunk(k, int(padded - k) / kFloats, [&](int64_t at) { return load_features(point, at, d); });

  const uint8_t offset = IsQuery ? 0 : kByteOffset;
  const float squared = sum_lanes(squares);
  if (!(squared < kMostSquare)) {
    std::memset(to, offset, Digits::stride(d));
    const bool has_nan = std::any_of(point, point + d, [](T value) { return value != value; });
    return {0, 0, 0, has_nan ? std::numeric_limits<float>::quiet_NaN() : -kInfinity<float>, 0};
  }
  float step = std::max(largest_lane(largest) / 127, 1 / kFinestScale);
  if (byte_instructions().product == ByteProduct::kHalves) {
    // Rounding lengthens 32 digits by less than 3, and 181² fits in 16 bits. It adds at most 1 to a pair.
    step =
        std::max({step, std::sqrt(largest_lane(longest_half)) / 178, IsQuery ? largest_lane(largest_pair) / 127 : 0});
  }
  // Adding this rounds to a whole number, which the low bits then hold.
  const Floats shift = splat(0x1.8p23f), scale = splat(1 / step);
  Floats errors[2] = {};
  for (k = 0; k < padded; k += 4 * kFloats) {
    Quads digits[4];
    PK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Floats z = load(centred + k + i * kFloats), shifted = mul_add(z, scale, shift);
      const Floats error = mul_add(z, scale, shift - shifted);
      errors[i % 2] = mul_add(error, error, errors[i % 2]);
      digits[i] = Quads(shifted) - Quads(shift);
    }
    const Bytes bytes = narrow_to_bytes(digits) ^ offset;
    k + kVectorBytes <= d ? store(to + k, bytes) : void(std::memcpy(to + k, &bytes, Digits::stride(d) - k));
  }
  return {step, step * std::sqrt(sum_lanes(errors[0] + errors[1])), std::sqrt(squared + kLeastSquare), squared, 0};
}

template <class T>
void Rounder<T>::round_rows(const Distinct& rows, const Matrix& matrix, Band band, Digits& to, int64_t to_first,
                            Ahead& ahead) {
  const float share = allowance(d_);
  for (int r = 0; r < band.rows; ++r) {
    ahead.step();
    rows.load(matrix, band.first + r, 1, point_);
    Rounded row = round<false>(centre_->point.data(), to.bytes.data() + (to_first + r) * Digits::stride(d_));
    if (row.step > 0) {
      const float room = is_product_ ? 0 : share * row.length * row.length;
      row.least = is_product_ ? 0 : row.least - room, row.slack = 2 * room;
    }
    to.facts.data()[to_first + r] = row;
  }
}

template <class T>
Rounded Rounder<T>::round_query(const Distinct& queries, const Matrix& matrix, int64_t place, uint8_t* to) {
  const float share = allowance(d_);
  const T* centre = centre_->point.data();
  queries.load(matrix, place, 1, point_);
  if (is_product_ && !origin_.data()) origin_.zeroed(round_up(d_, kHalvesChunk));
  const Rounded query = round<true>(is_product_ ? origin_.data() : centre, to);
  if (query.step == 0) return query;
  const float length = query.length, rounded_length = length + query.error;
  if (!is_product_) {
    const float room = share * length * length;
    return {2 * query.step, 2 * query.error, 2 * rounded_length, query.least - room, 2 * room};
  }
  // -x.y = -x.c - x.(y - c)
  if (!(length * centre_->length < kMostSquare)) return {0, 0, 0, -kInfinity<float>, 0};
  Vec<T> product{};
  for (int64_t k = 0; k < d_; k += kLanes<T>)
    product = mul_add(load_features(point_[0], k, d_), load(centre + k), product);
  const float room = share * length * centre_->length;
  return {query.step, query.error + share * length, rounded_length, float(-sum_lanes(product)) - room, 2 * room};
}

template struct Centre<float>;
template struct Centre<double>;
template class Rounder<float>;
template class Rounder<double>;

}  // namespace pairkit
