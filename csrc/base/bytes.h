// Products and bit counts of bytes. Their best instructions do not follow the vector width, so each is chosen at run
// time, and written as assembly that needs no compiler flag.
#pragma once

#include "base/simd.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pairkit {

using Bytes = Vec<uint8_t>;
using Quads = Vec<int32_t>;  // four bytes in each lane, or a sum of their products

// Both add to each lane the products of its four bytes: the first factor's are signed values plus kByteOffset, and the
// second's are signed. Sums wrap around.
enum class ByteProduct {
  kNone,
  // A lane is two sums of 16 bits, over its first two bytes and its last two. They take two instructions, where sums of
  // 32 bits would take three. The two signed magnitudes of a sum must add up to at most 128.
  kHalves,
  kWhole,
};

#if defined(__x86_64__)
inline constexpr int kByteOffset = 128;
#else
inline constexpr int kByteOffset = 0;
#endif

struct ByteInstructions {
  ByteProduct product = ByteProduct::kNone;
  bool counts_bits = false;
};

inline const ByteInstructions& byte_instructions() {
  static const ByteInstructions found = []() -> ByteInstructions {
    [[maybe_unused]] unsigned a = 0, b = 0, c = 0, d = 0;
#if defined(__AVX512F__)
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    const bool vnni = c >> 11 & 1, bitalg = c >> 12 & 1;
    return {vnni ? ByteProduct::kWhole : ByteProduct::kHalves, bitalg};
#elif defined(__AVX2__)
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    const bool vnni = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
    return {vnni ? ByteProduct::kWhole : ByteProduct::kHalves, false};
#elif defined(__aarch64__) && defined(__linux__)
    return {getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? ByteProduct::kWhole : ByteProduct::kNone, true};
#elif defined(__ARM_FEATURE_DOTPROD)
    return {ByteProduct::kWhole, true};
#else
    return {};
#endif
  }();
  return found;
}

template <ByteProduct Product>
PK_INLINE Quads add_products(Quads total, [[maybe_unused]] Quads offset, [[maybe_unused]] Quads plain) {
#if defined(__AVX2__)
  if constexpr (Product == ByteProduct::kHalves) {
    const auto pairs = PK_X86(maddubs_epi16)(Vec<long long>(offset), Vec<long long>(plain));
    // Given the intrinsic, GCC copies the total at each step.
    asm("vpaddw %1, %0, %0" : "+v"(total) : "v"(pairs));
    return total;
  }
#endif
#if defined(__AVX512F__)
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(offset), "v"(plain));
#elif defined(__AVX2__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(offset), "x"(plain));
#elif defined(__ARM_FEATURE_DOTPROD)
  total = vdotq_s32(total, int8x16_t(offset), int8x16_t(plain));
#elif defined(__aarch64__)
  // sdot, by its encoding: no directive enables it in both GCC's assembler and Clang's.
  asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Lpk_v\\n, \\n\n"
      ".endr\n"
      ".inst 0x4e809400 | .Lpk_%0 | (.Lpk_%1 << 5) | (.Lpk_%2 << 16)"
      : "+w"(total)
      : "w"(offset), "w"(plain));
#endif
  return total;
}

// Each lane's sum, in 32 bits.
template <ByteProduct Product>
PK_INLINE Quads whole_sums(Quads total) {
#if defined(__AVX2__)
  if constexpr (Product == ByteProduct::kHalves) {
    return Quads(PK_X86(madd_epi16)(Vec<long long>(total), PK_X86(set1_epi16)(1)));
  }
#endif
  return total;
}

template <ByteProduct Product>
PK_INLINE Quads negated_sums(Quads total) {
  return Product == ByteProduct::kHalves ? Quads(-Vec<uint16_t>(total)) : -total;
}

// The lanes of four vectors, in order. Each must fit in a signed byte.
PK_INLINE Bytes narrow_to_bytes(const Quads (&from)[4]) {
#if defined(PK_X86)
  const auto pack = [](Quads a, Quads b) { return PK_X86(packs_epi32)(Vec<long long>(a), Vec<long long>(b)); };
  // Packing stays within each 16 bytes.
  return []<size_t... I>(Quads mixed, std::index_sequence<I...>) {
    constexpr size_t blocks = sizeof...(I) / 4;
    return Bytes(__builtin_shufflevector(mixed, mixed, (I % blocks * 4 + I / blocks)...));
  }(Quads(PK_X86(packs_epi16)(pack(from[0], from[1]), pack(from[2], from[3]))),
         std::make_index_sequence<kLanes<int32_t>>());
#else
  return []<size_t... I>(const Quads(&v)[4], std::index_sequence<I...>) {
    const auto evens = [](Bytes a, Bytes b) { return __builtin_shufflevector(a, b, (2 * I)...); };
    return evens(evens(Bytes(v[0]), Bytes(v[1])), evens(Bytes(v[2]), Bytes(v[3])));
  }(from, std::make_index_sequence<kVectorBytes>());
#endif
}

// Bit i says whether byte i is not 0.
PK_INLINE uint64_t nonzero_bytes(Bytes bytes) {
#if defined(__AVX512F__)
  return _mm512_test_epi8_mask(__m512i(bytes), __m512i(bytes));
#elif defined(PK_X86)
  return uint32_t(PK_X86(movemask_epi8)(Vec<long long>(bytes != 0)));
#else
  // The product gathers each byte's lowest bit in the top byte.
  const Vec<uint64_t> ones = Vec<uint64_t>(bytes != 0) & 0x0101010101010101;
  uint64_t bits = 0;
  for (int i = 0; i < kLanes<uint64_t>; ++i) bits |= ones[i] * 0x0102040810204080 >> 56 << 8 * i;
  return bits;
#endif
}

// The number of bits that are set in each byte. `Native` needs ByteInstructions::counts_bits.
template <bool Native>
PK_INLINE Bytes count_bits(Bytes bytes) {
#if defined(__AVX512F__)
  if constexpr (Native) {
    asm("vpopcntb %0, %0" : "+v"(bytes));
    return bytes;
  }
#endif
#if defined(__AVX2__)
  const auto look_up = []<size_t... I>(Bytes nibbles, std::index_sequence<I...>) {
    constexpr Bytes table{uint8_t(__builtin_popcount(I % 16))...};
    return Bytes(PK_X86(shuffle_epi8)(Vec<long long>(table), Vec<long long>(nibbles & 15)));
  };
  constexpr auto each = std::make_index_sequence<kVectorBytes>();
  return look_up(bytes, each) + look_up(Bytes(Vec<uint16_t>(bytes) >> 4), each);
#elif defined(__aarch64__)
  return vcntq_u8(bytes);
#else
  bytes -= Bytes(Vec<uint16_t>(bytes) >> 1) & 0x55;
  bytes = (bytes & 0x33) + (Bytes(Vec<uint16_t>(bytes) >> 2) & 0x33);
  return (bytes + Bytes(Vec<uint16_t>(bytes) >> 4)) & 15;
#endif
}

}  // namespace pairkit
