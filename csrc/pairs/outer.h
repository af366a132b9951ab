// Register tiles of a matrix product, whose lanes run along one factor's lines.
#pragma once

#include "base/simd.h"

namespace pairkit {

// Element (i, j) is first[i * across + j * along].
template <class T>
struct Scalars {
  const T* first;
  int64_t across, along;
};

// total[i] += sum over j < depth of scalars(i, j) * (line j's vectors).
template <int Count, int Vectors, class T>
PK_INLINE void add_outer_products(Scalars<T> scalars, const T* line, int64_t stride, int64_t depth,
                                  Vec<T> (&total)[Count][Vectors]) {
  do {
    Vec<T> vectors[Vectors];
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) vectors[v] = load(line + v * kLanes<T>);
    PK_UNROLL
    for (int i = 0; i < Count; ++i) {
      const Vec<T> factor = splat(scalars.first[i * scalars.across]);
      PK_UNROLL
      for (int v = 0; v < Vectors; ++v) total[i][v] = mul_add(factor, vectors[v], total[i][v]);
    }
    scalars.first += scalars.along, line += stride;
  } while (--depth > 0);
}

template <int Count, int Vectors, class T>
PK_INLINE void add_block(Vec<T> (&block)[Count][Vectors], T* line, int64_t stride) {
  PK_UNROLL
  for (int i = 0; i < Count; ++i, line += stride) {
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) store<T>(line + v * kLanes<T>, load(line + v * kLanes<T>) + block[i][v]);
  }
}

inline constexpr int kOuterChain = 16, kOuterDepth = kOuterChain * kOuterChain;
// Between lines of so many scalars. The excess keeps them out of each other's cache sets.
template <class T>
static constexpr int kOuterStride = kOuterDepth + 64 / sizeof(T);

// The same sums for up to kOuterDepth lines without gaps, and lines of scalars that lie kOuterStride apart, in chains
// of at most kOuterChain terms: 15.5 eps. Each register ends its chains at another step. Ending them all at once stalls
// the multipliers for a fifth of the time. Not inlined, so that it has the registers to itself.
template <int Count, int Vectors, class T>
__attribute__((noinline)) void sum_outer_products(const T* scalars, const T* line, int64_t depth,
                                                  Vec<T> (&sums)[Count][Vectors]) {
  constexpr int width = Vectors * kLanes<T>;
  const auto for_each_sum = [](auto visit) __attribute__((always_inline)) {
    PK_UNROLL
    for (int i = 0; i < Count; ++i) {
      PK_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(i, v);
    }
  };
  Vec<T> head[Count][Vectors] = {}, chains[Count][Vectors];
  if (const int64_t rest = depth % kOuterChain) {
    add_outer_products(Scalars<T>{scalars, kOuterStride<T>, 1}, line, width, rest, head);
    scalars += rest, line += rest * width;
  }
  for_each_sum([&](int i, int v) { sums[i][v] = head[i][v]; });
  if (depth < kOuterChain) return;
  for_each_sum([&](int i, int v) { chains[i][v] = start_chain<Vec<T>>(); });
  for (int64_t left = depth / kOuterChain; left > 0; --left, scalars += kOuterChain, line += kOuterChain * width) {
    PK_UNROLL
    for (int step = 0; step < kOuterChain; ++step) {
      Vec<T> vectors[Vectors];
      PK_UNROLL
      for (int v = 0; v < Vectors; ++v) vectors[v] = load(line + step * width + v * kLanes<T>);
      PK_UNROLL
      for (int i = 0; i < Count; ++i) {
        const Vec<T> factor = splat(scalars[i * kOuterStride<T> + step]);
        PK_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const bool ends = step == (i * Vectors + v) * kOuterChain / (Count * Vectors);
          chains[i][v] = ends ? restart_chain(chains[i][v], factor, vectors[v], sums[i][v])
                              : continue_chain(chains[i][v], factor, vectors[v]);
        }
      }
      // Keeps the steps in order, and the sums out of the registers.
      asm volatile("" : : : "memory");
    }
  }
  for_each_sum([&](int i, int v) { sums[i][v] += chains[i][v]; });
}

}  // namespace pairkit
