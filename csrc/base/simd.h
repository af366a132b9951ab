// Vectors of the widest size that this build's instruction set has. Only this file and bytes.h have intrinsics:
// everything else is written once, on the compiler's vector extensions.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
// GCC 12 mistakes the AVX-512 header's deliberately undefined vectors for bugs.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PK_INLINE inline __attribute__((always_inline))
// Register tiles are arrays that stay in registers only if every loop over them is unrolled.
#define PK_UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
#define PK_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define PK_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define PK_X86(name) _mm_##name
#endif

namespace pairkit {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int Bytes>
struct VectorType {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vec = typename VectorType<T, Bytes>::type;
template <class V>
using Lane = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
// The signed integer vector that holds V's bit patterns, and the results of comparing it.
template <class V>
using Bits = decltype(std::declval<V>() < std::declval<V>());

// Variable templates are static. GCC would export inline ones, and modules of different widths would then share them.
template <class T>
static constexpr int kLanes = kVectorBytes / sizeof(T);
template <class V>
static constexpr bool kIsFloat = std::is_same_v<Lane<V>, float>;
template <class T>
static constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
PK_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

template <class T>
PK_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
PK_INLINE void store(T* to, Vec<T> v) {
  // A typed store: after a memcpy the compiler must reload everything that the bytes might have overwritten.
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(alignof(T))));
  *reinterpret_cast<Unaligned*>(to) = v;
}

// Keeps the compiler from loading a value again at each of its uses.
template <class V>
PK_INLINE V in_register(V v) {
#if defined(PK_X86)
  asm("" : "+v"(v));
#endif
  return v;
}

// 0, 1, 2, ...
template <class V>
PK_INLINE V lane_numbers() {
  return []<size_t... I>(std::index_sequence<I...>) {
    return V{Lane<V>(I)...};
  }(std::make_index_sequence<sizeof(V) / sizeof(Lane<V>)>());
}

// Reads 0 <= count <= lanes elements and nothing past them; the other lanes are 0.
template <class T>
PK_INLINE Vec<T> load_first(const T* from, int count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  using B = Bits<Vec<T>>;
  const auto mask = __m256i(lane_numbers<B>() < Lane<B>(count));
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, mask);
  if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(from, mask);
#else
  Vec<T> v{};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
#endif
}

// a * b + c, rounded once where the hardware can.
template <class V>
PK_INLINE V mul_add(V a, V b, V c) {
#if defined(__AVX2__)
  if constexpr (kIsFloat<V>) return PK_X86(fmadd_ps)(a, b, c);
  if constexpr (!kIsFloat<V>) return PK_X86(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
  if constexpr (kIsFloat<V>) return vfmaq_f32(c, a, b);
  if constexpr (!kIsFloat<V>) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// The next three keep `total` in its register, and their place in the order. Left to itself, GCC moves the totals of a
// long unrolled loop from register to register until it spills them.

// Gives 0.
template <class V>
PK_INLINE V start_chain() {
  V total{};
#if defined(__AVX2__)
  asm volatile("vxorps %0, %0, %0" : "=v"(total));
#endif
  return total;
}

// a * b + total
template <class V>
PK_INLINE V continue_chain(V total, V a, V b) {
#if defined(__AVX2__)
  if constexpr (kIsFloat<V>) asm volatile("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  if constexpr (!kIsFloat<V>) asm volatile("vfmadd231pd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
#else
  return in_register(mul_add(a, b, total));
#endif
}

// Adds the total to `ended`, and gives a * b.
template <class V>
PK_INLINE V restart_chain(V total, V a, V b, V& ended) {
#if defined(__AVX2__)
#define PK_RESTART(type)                                                          \
  asm volatile("vadd" type " %1, %0, %0; vmovaps %0, %1; vmul" type " %3, %2, %0" \
               : "+&v"(total), "+m"(ended)                                        \
               : "v"(a), "v"(b))
  if constexpr (kIsFloat<V>) PK_RESTART("ps");
  if constexpr (!kIsFloat<V>) PK_RESTART("pd");
#undef PK_RESTART
  return total;
#else
  ended += total;
  return in_register(a * b);
#endif
}

template <class V>
PK_INLINE V root(V v) {
#if defined(PK_X86)
  if constexpr (kIsFloat<V>) return PK_X86(sqrt_ps)(v);
  if constexpr (!kIsFloat<V>) return PK_X86(sqrt_pd)(v);
#else
  for (int i = 0; i < kLanes<Lane<V>>; ++i) v[i] = std::sqrt(v[i]);
  return v;
#endif
}

// The root to within 0.6 ulp, exact for perfect squares, and rough for subnormal numbers. AVX-512's estimate and a
// Newton step are faster than the divider on Intel cores.
template <class V>
PK_INLINE V quick_root(V v) {
#if defined(__AVX512F__)
  using T = Lane<V>;
  V inverse;
  if constexpr (kIsFloat<V>) {
    inverse = _mm512_rsqrt14_ps(v);
  } else {
    inverse = _mm512_rsqrt14_pd(v);
    const V error = mul_add(-(v * inverse), inverse, splat(T(1)));
    inverse = mul_add(inverse, error * mul_add(error, splat(T(0.375)), splat(T(0.5))), inverse);
  }
  const V rough = v * inverse, refined = mul_add(mul_add(-rough, rough, v), inverse * T(0.5), rough);
  // Passes 0 and inf through, which made NaN.
  constexpr int kZeroAndInfinity = 0x100100;
  if constexpr (kIsFloat<V>) return _mm512_fixupimm_ps(refined, v, _mm512_set1_epi32(kZeroAndInfinity), 0);
  if constexpr (!kIsFloat<V>) return _mm512_fixupimm_pd(refined, v, _mm512_set1_epi64(kZeroAndInfinity), 0);
#else
  return root(v);
#endif
}

// If either argument is NaN, both of these return the second.
template <class V>
PK_INLINE V lesser(V a, V b) {
#if defined(PK_X86)
  if constexpr (std::is_same_v<V, Vec<float>>) return PK_X86(min_ps)(a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return PK_X86(min_pd)(a, b);
#endif
  return a < b ? a : b;
}
template <class V>
PK_INLINE V greater(V a, V b) {
#if defined(PK_X86)
  if constexpr (std::is_same_v<V, Vec<float>>) return PK_X86(max_ps)(a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return PK_X86(max_pd)(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
PK_INLINE V magnitude(V v) {
  return V(Bits<V>(v) & std::numeric_limits<Lane<Bits<V>>>::max());
}

// v, negated in the lanes where `sign` has its sign bit set.
template <class V>
PK_INLINE V flip_by(V v, V sign) {
  return V(Bits<V>(v) ^ (Bits<V>(sign) & std::numeric_limits<Lane<Bits<V>>>::min()));
}

// v where the comparison holds, else 0.
template <class V>
PK_INLINE V keep(Bits<V> mask, V v) {
  return V(mask & Bits<V>(v));
}

// Bit i is lane i of a comparison's result.
template <class B>
PK_INLINE unsigned lane_mask(B mask) {
#if defined(__AVX512F__)
  return sizeof(Lane<B>) == 4 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(PK_X86)
  return sizeof(Lane<B>) == 4 ? PK_X86(movemask_ps)(Vec<float>(mask)) : PK_X86(movemask_pd)(Vec<double>(mask));
#else
  unsigned bits = 0;
  for (int i = 0; i < kLanes<Lane<B>>; ++i) bits |= unsigned(mask[i] & 1) << i;
  return bits;
#endif
}

// The other way.
template <class V>
PK_INLINE Bits<V> lanes_of(unsigned bits) {
  return (Lane<Bits<V>>(bits) & 1 << lane_numbers<Bits<V>>()) != 0;
}

// lane_mask(~(a > b)), which GCC takes through a vector on AVX-512.
template <class V>
PK_INLINE unsigned lanes_not_above(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (kIsFloat<V>) return _mm512_cmp_ps_mask(a, b, _CMP_NGT_UQ);
  if constexpr (!kIsFloat<V>) return _mm512_cmp_pd_mask(a, b, _CMP_NGT_UQ);
#else
  return lane_mask(~(a > b));
#endif
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each choice of eight lanes, their numbers, a byte each.
inline constexpr auto kChosenLanes = [] {
  std::array<uint64_t, 256> table{};
  for (unsigned lanes = 0; lanes < 256; ++lanes) {
    for (int lane = 7; lane >= 0; --lane) table[lanes] = lanes >> lane & 1 ? table[lanes] << 8 | lane : table[lanes];
  }
  return table;
}();
#endif

// Stores the lanes whose bits are set, one after another. It may write a whole vector.
template <class T>
PK_INLINE void store_chosen(T* to, Vec<T> v, unsigned lanes) {
#if defined(__AVX512F__)
  const auto bits = __m512i(v);
  store(to,
        Vec<T>(sizeof(T) == 4 ? _mm512_maskz_compress_epi32(lanes, bits) : _mm512_maskz_compress_epi64(lanes, bits)));
#elif defined(__AVX2__)
  // Each bit twice.
  if constexpr (sizeof(T) == 8) lanes = (lanes | lanes << 2) & 0x33, lanes = 3 * ((lanes | lanes << 1) & 0x55);
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kChosenLanes[lanes]));
  store(to, Vec<T>(_mm256_permutevar8x32_epi32(__m256i(v), order)));
#else
  PK_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) *to = v[i], to += lanes >> i & 1;
#endif
}

// Combines all lanes by a tree of `combine(V, V)`.
template <class V, class Combine, int Step = kLanes<Lane<V>> / 2>
PK_INLINE Lane<V> fold_lanes(V v, Combine combine) {
  if constexpr (Step == 0) {
    return v[0];
  } else {
    const V swapped = [&]<size_t... I>(std::index_sequence<I...>) {
      return __builtin_shufflevector(v, v, (I ^ Step)...);
    }(std::make_index_sequence<kLanes<Lane<V>>>());
    return fold_lanes<V, Combine, Step / 2>(combine(v, swapped), combine);
  }
}

template <class V>
PK_INLINE Lane<V> sum_lanes(V v) {
  return fold_lanes(v, [](V a, V b) { return a + b; });
}

// to[i] = sum_lanes(from[i]), in far fewer steps. `to` has room for whole vectors, and `from` is overwritten.
template <int Count, int Step = 1, class V>
PK_INLINE void sum_each(V* from, Lane<V>* to) {
  constexpr int lanes = kLanes<Lane<V>>;
  if constexpr (Step == lanes) {
    PK_UNROLL
    for (int i = 0; i < Count; ++i) store(to + i * lanes, from[i]);
  } else {
    const auto interleave_sums = []<size_t... I>(V a, V b, std::index_sequence<I...>) {
      return __builtin_shufflevector(a, b, (I & Step ? I + lanes : I)...) +
             __builtin_shufflevector(a, b, (I & Step ? I - Step + lanes : I + Step)...);
    };
    PK_UNROLL
    for (int i = 0; i < Count; i += 2) {
      from[i / 2] = interleave_sums(from[i], from[std::min(i + 1, Count - 1)], std::make_index_sequence<lanes>());
    }
    sum_each<(Count + 1) / 2, 2 * Step>(from, to);
  }
}

// Transposes a lanes x lanes block, by swapping ever smaller off-diagonal blocks.
template <class V, int Step = kLanes<Lane<V>> / 2>
PK_INLINE void transpose(V* rows) {
  constexpr int lanes = kLanes<Lane<V>>;
  const auto swap_blocks = []<size_t... I>(V& a, V& b, std::index_sequence<I...>) {
    const V low = __builtin_shufflevector(a, b, (I & Step ? I - Step + lanes : I)...);
    b = __builtin_shufflevector(a, b, (I & Step ? I + lanes : I + Step)...);
    a = low;
  };
  PK_UNROLL
  for (int i = 0; i < lanes; ++i) {
    if (!(i & Step)) swap_blocks(rows[i], rows[i + Step], std::make_index_sequence<lanes>());
  }
  if constexpr (Step > 1) transpose<V, Step / 2>(rows);
}

// Reads one float64 vector's worth of elements, and widens them.
template <class T>
PK_INLINE Vec<double> load_as_double(const T* from) {
  Vec<T, kLanes<double> * sizeof(T)> v;
  std::memcpy(&v, from, sizeof v);
#if defined(__AVX2__)
  // GCC splits the generic conversion in two.
  if constexpr (std::is_same_v<T, float>) return PK_X86(cvtps_pd)(v);
#endif
  return __builtin_convertvector(v, Vec<double>);
}

// One step of Kahan's summation. The carry is dropped once the total is infinite, where it would turn into
// NaN.
template <class V>
PK_INLINE void add_compensated(V& total, V& carry, V term) {
  const V corrected = term - carry, next = total + corrected;
  carry = (next - total) - corrected;
  carry = keep(magnitude(carry) < kInfinity<Lane<V>>, carry);
  total = next;
}

// The full products of the lanes' low 32 bits.
PK_INLINE Vec<uint64_t> multiply_low_halves(Vec<uint64_t> a, Vec<uint64_t> b) {
#if defined(PK_X86)
  return Vec<uint64_t>(PK_X86(mul_epu32)(Vec<long long>(a), Vec<long long>(b)));
#else
  return (a & 0xffffffff) * (b & 0xffffffff);
#endif
}

}  // namespace pairkit
