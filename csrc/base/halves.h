// The 16-bit floats.
#pragma once

#include <algorithm>
#include <bit>

#include "base/simd.h"

namespace pairkit {

// The conversions are branch-free, so that loops over them vectorise. Narrowing rounds to nearest, ties to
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

}  // namespace pairkit
