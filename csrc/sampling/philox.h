// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). Each word is a pure function of its position, so the
// draws do not depend on which thread makes them.
#pragma once

#include "base/simd.h"

namespace pairkit::sampling {

using Words = Vec<uint64_t>;

// Words are made this many at a time, on every instruction set.
inline constexpr int kBatch = 32;

// The keys of the ten rounds. In memory, each costs one load to broadcast.
struct Seed {
  uint64_t keys[10][2];

  explicit Seed(uint64_t seed) {
    for (uint64_t round = 0; round < 10; ++round) {
      keys[round][0] = seed + round * 0x9E3779B9;
      keys[round][1] = (seed >> 32) + round * 0xBB67AE85;
    }
  }
};

// One of the 2^64 independent sequences that a seed has.
struct Stream {
  const Seed* seed;
  uint64_t id;

  // Counter (16 * batch + i, id) gives words[i] and words[16 + i].
  [[gnu::noinline]] void fill(uint64_t batch, uint64_t* words) const {
    constexpr int kCounters = kBatch / 2, kWidth = kLanes<uint64_t>;
    // A round is one dependency chain, so two vectors go through together.
    for (int first = 0; first < kCounters; first += 2 * kWidth) {
      // Each 32-bit word has a 64-bit lane, whose upper half is ignored.
      Words x[2][4];
      PK_UNROLL
      for (int v = 0; v < 2; ++v) {
        x[v][0] = lane_numbers<Words>() + (batch * kCounters + first + v * kWidth);
        x[v][1] = x[v][0] >> 32;
        x[v][2] = splat(id);
        x[v][3] = x[v][2] >> 32;
      }
      PK_UNROLL
      for (const auto& key : seed->keys) {
        PK_UNROLL
        for (auto& y : x) {
          const Words a = multiply_low_halves(y[0], splat<uint64_t>(0xD2511F53));
          const Words b = multiply_low_halves(y[2], splat<uint64_t>(0xCD9E8D57));
          y[0] = (b >> 32) ^ (y[1] ^ key[0]);
          y[1] = b;
          y[2] = (a >> 32) ^ (y[3] ^ key[1]);
          y[3] = a;
        }
      }
      PK_UNROLL
      for (int v = 0; v < 2; ++v) {
        store(words + first + v * kWidth, (x[v][0] & 0xffffffff) | x[v][1] << 32);
        store(words + first + v * kWidth + kCounters, (x[v][2] & 0xffffffff) | x[v][3] << 32);
      }
    }
  }

  // Where a rejected word is replaced from.
  Stream retry() const { return {seed, id + (uint64_t{1} << 52)}; }
};

// The two streams of one row of a call. An algorithm that needs two kinds of numbers takes one from each.
struct Streams {
  Stream first, second;
  Streams(const Seed& seed, uint64_t row) : first{&seed, 2 * row}, second{&seed, 2 * row + 1} {}
};

// Uniform on the odd multiples of 2^-53 below 1: never 0, never 1, and 1 - u is exact.
PK_INLINE Vec<double> unit_interval(Words words) {
  return Vec<double>(words >> 12 | Words(splat(1.0))) - (1 - 0x1p-53);
}

}  // namespace pairkit::sampling
