// The four float types as logits: their values, and the largest of many. The 16-bit ones are read as they are, since a
// widened copy would take longer than the draw.
#pragma once

#include <bit>

#include "base/halves.h"

namespace pairkit::sampling {

template <int MantissaBits>
struct Narrow {
  static constexpr int16_t kInfinite = 0x7fff >> MantissaBits << MantissaBits;
  int16_t bits;
};
using HalfLogit = Narrow<10>;
using BrainLogit = Narrow<7>;

PK_INLINE double value_of(double logit) { return logit; }
PK_INLINE double value_of(BrainLogit logit) { return BFloat16::widen(logit.bits); }
PK_INLINE double value_of(HalfLogit logit) { return Float16::widen(logit.bits); }

// The same for every type and instruction set, so that neither changes the draws.
inline constexpr int kTileColumns = 32;

// The largest logit in each column of a tile of `depth` lines. False if one of the logits is NaN.
template <class T>
PK_INLINE bool find_peaks(const T* tile, int64_t depth, double* peaks) {
  constexpr int kVectors = kTileColumns / kLanes<T>;
  Vec<T> highest[kVectors];
  Bits<Vec<T>> unordered{};
  PK_UNROLL
  for (auto& high : highest) high = splat(-kInfinity<T>);
  for (int64_t line = 0; line < depth; ++line, tile += kTileColumns) {
    Bits<Vec<T>> in_line{};
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> logits = in_register(load(tile + v * kLanes<T>));
      highest[v] = greater(logits, highest[v]);
      in_line |= logits != logits;
    }
    unordered |= in_line;
  }
  T found[kTileColumns];
  PK_UNROLL
  for (int v = 0; v < kVectors; ++v) store(found + v * kLanes<T>, highest[v]);
  for (int i = 0; i < kTileColumns; i += kLanes<double>) store(peaks + i, load_as_double(found + i));
  return !lane_mask(unordered);
}

template <int MantissaBits>
PK_INLINE bool find_peaks(const Narrow<MantissaBits>* tile, int64_t depth, double* peaks) {
  using V = Vec<int16_t>;
  constexpr int kWidth = kLanes<int16_t>, kVectors = kTileColumns / kWidth;
  constexpr int16_t kInfinite = Narrow<MantissaBits>::kInfinite;
  // To integers in the floats' order, with NaNs beyond both infinities; and back again.
  const auto reorder = [](V bits) { return bits ^ (bits >> 15 & 0x7fff); };
  V highest[kVectors], lowest{};
  PK_UNROLL
  for (V& high : highest) high = splat<int16_t>(~kInfinite);
  for (int64_t line = 0; line < depth; ++line, tile += kTileColumns) {
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const V keys = reorder(load(&tile[v * kWidth].bits));
      highest[v] = greater(keys, highest[v]);
      lowest = lesser(keys, lowest);
    }
  }
  int16_t found[kTileColumns];
  V unordered = lowest < int16_t{~kInfinite};
  PK_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    unordered |= highest[v] > kInfinite;
    store(found + v * kWidth, reorder(highest[v]));
  }
#pragma omp simd
  for (int i = 0; i < kTileColumns; ++i) peaks[i] = value_of(Narrow<MantissaBits>{found[i]});
  return !lane_mask(Vec<int32_t>(unordered) != 0);
}

}  // namespace pairkit::sampling
