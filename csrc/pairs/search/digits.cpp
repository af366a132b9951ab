#include "pairs/search/digits.h"

#include <span>

#include "base/pages.h"

namespace pairkit {
namespace {

using Floats = Vec<float>;
constexpr int kFloats = kLanes<float>;

// Within these, no step of a bound overflows, and what underflows is far below its allowance for rounding.
constexpr float kLeastSquare = 0x1p-80f, kMostSquare = 0x1p100f, kLeastStep = 0x1p-50f;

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

// Lane i combines the lanes of from[i], which it overwrites.
template <class Combine>
PK_INLINE Floats fold_each(Floats* from, Combine combine) {
  transpose(from);
  Floats total = from[0];
  PK_UNROLL
  for (int i = 1; i < kFloats; ++i) total = combine(from[i], total);
  return total;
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
void Rounder<T>::round(int count, const T* centre, uint8_t* digits, Rounded* facts, Ahead& ahead) {
  const int64_t d = d_, padded = round_up(d, 4 * kFloats), stride = Digits::stride(d);
  const T* scales = scales_;
  // Rounding lengthens 32 digits by less than 3, and 181^2 fits in 16 bits. It adds at most 1 to a pair.
  const bool halves = byte_instructions().product == ByteProduct::kHalves;
  constexpr float kLongestHalf = 178, kLargest = 127;
  float* const all = centred_.reserve(kFloats * padded);
  Floats squares[kFloats] = {}, needs[kFloats] = {};
  for (int p = 0; p < count; ++p) {
    const T* point = points_[p];
    float* centred = all + p * padded;
    Floats total{}, largest{}, longest_half{};
    const auto chunk = [&](int64_t begin, int vectors, auto fetch) __attribute__((always_inline)) {
      ahead.step();
      Floats sums[2] = {};
      for (int64_t first = begin; first < begin + vectors * kFloats; first += 4 * kFloats) {
        PK_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Floats z = as_floats<T>(first + i * kFloats, [&](int64_t k) {
            const Vec<T> difference = fetch(k) - load(centre + k);
            return scales ? difference * load(scales + k) : difference;
          });
          store(centred + first + i * kFloats, z);
          sums[i % 2] = mul_add(z, z, sums[i % 2]);
          largest = greater(IsQuery && halves ? plus_partner<1>(magnitude(z)) : magnitude(z), largest);
        }
      }
      total += sums[0] + sums[1];
      longest_half = greater(totals_of_halves(sums[0] + sums[1]), longest_half);
    };
    int64_t k = 0;
    for (; k + kHalvesChunk <= d; k += kHalvesChunk) {
      chunk(k, kHalvesChunk / kFloats, [&](int64_t at) { return load(point + at); });
    }
    if (k < d) chunk(k, int(padded - k) / kFloats, [&](int64_t at) { return load_features(point, at, d); });
    squares[p] = total;
    needs[p] = greater(largest * largest * (1 / (kLargest * kLargest)),
                       longest_half * (halves / (kLongestHalf * kLongestHalf)));
  }

  const auto add = [](Floats a, Floats b) { return a + b; };
  const Floats squared = fold_each(squares, add), lengths = root(squared + kLeastSquare);
  const Floats steps =
      greater(root(fold_each(needs, [](Floats a, Floats b) { return greater(a, b); })), splat(kLeastStep));
  const Floats inverses = 1 / steps;
  const uint8_t offset = IsQuery ? 0 : kByteOffset;
  // Adding this rounds to a whole number, which the low bits then hold.
  const Floats shift = splat(0x1.8p23f);
  for (int p = 0; p < count; ++p) {
    const Floats scale = splat(inverses[p]);
    const float* centred = all + p * padded;
    Floats errors[2] = {};
    for (int64_t k = 0; k < padded; k += 4 * kFloats) {
      if (k % kHalvesChunk == 0) ahead.step();
      Quads rounded[4];
      PK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats z = load(centred + k + i * kFloats), shifted = mul_add(z, scale, shift);
        const Floats error = mul_add(z, scale, shift - shifted);
        errors[i % 2] = mul_add(error, error, errors[i % 2]);
        rounded[i] = Quads(Vec<uint32_t>(shifted) - Vec<uint32_t>(shift));
      }
      const Bytes bytes = narrow_to_bytes(rounded) ^ offset;
      // A later point of the group overwrites what goes past the end.
      const int64_t at = p * stride + k;
      at + kVectorBytes <= count* stride ? store(digits + at, bytes)
                                         : void(std::memcpy(digits + at, &bytes, stride - k));
    }
    squares[p] = errors[0] + errors[1];
  }

  const Floats errors = steps * root(fold_each(squares, add));
  for (int p = 0; p < count; ++p) {
    facts[p] = {steps[p], errors[p], lengths[p], squared[p], 0};
    if (squared[p] < kMostSquare) continue;
    // With a step of 0, its digits do not matter.
    const bool has_nan = std::any_of(points_[p], points_[p] + d, [](T value) { return value != value; });
    facts[p] = {0, 0, 0, has_nan ? std::numeric_limits<float>::quiet_NaN() : -kInfinity<float>, 0};
  }
}

template <class T>
void Rounder<T>::round_rows(const Distinct& rows, const Matrix& matrix, Band band, Digits& to, int64_t to_first,
                            Ahead& ahead) {
  const float share = allowance(d_);
  // Their centred copies should stay in L1.
  const int group = int(std::clamp<int64_t>(2048 / d_, 1, kFloats));
  for (int r = 0; r < band.rows; r += group) {
    const int count = std::min(group, band.rows - r);
    Rounded* facts = to.facts.data() + to_first + r;
    rows.load(matrix, band.first + r, count, points_);
    round<false>(count, centre_->point.data(), to.bytes.data() + (to_first + r) * Digits::stride(d_), facts, ahead);
    for (Rounded& row : std::span(facts, count)) {
      if (row.step == 0) continue;
      const float room = is_product_ ? 0 : share * row.length * row.length;
      row.least = is_product_ ? 0 : row.least - room, row.slack = 2 * room;
    }
  }
}

template <class T>
void Rounder<T>::round_queries(const Distinct& queries, const Matrix& matrix, Band band, uint8_t* digits,
                               Rounded* facts) {
  const float share = allowance(d_);
  const T* centre = centre_->point.data();
  queries.load(matrix, band.first, band.rows, points_);
  if (is_product_ && !origin_.data()) origin_.zeroed(round_up(d_, kHalvesChunk));
  Ahead none;
  round<true>(band.rows, is_product_ ? origin_.data() : centre, digits, facts, none);
  for (int p = 0; p < band.rows; ++p) {
    Rounded& query = facts[p];
    const float length = query.length, rounded_length = length + query.error;
    if (query.step == 0) continue;
    if (!is_product_) {
      const float room = share * length * length;
      query = {2 * query.step, 2 * query.error, 2 * rounded_length, query.least - room, 2 * room};
    } else if (length * centre_->length < kMostSquare) {
      // -x.y = -x.c - x.(y - c)
      Vec<T> product{};
      for (int64_t k = 0; k < d_; k += kLanes<T>)
        product = mul_add(load_features(points_[p], k, d_), load(centre + k), product);
      const float room = share * length * centre_->length;
      query = {query.step, query.error + share * length, rounded_length, float(-sum_lanes(product)) - room, 2 * room};
    } else {
      query = {0, 0, 0, -kInfinity<float>, 0};
    }
  }
}

template struct Centre<float>;
template struct Centre<double>;
template class Rounder<float>;
template class Rounder<double>;

}  // namespace pairkit
