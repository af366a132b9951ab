// The gradients of sum w |x - y|^2 as matrix products of centred points: 2 (x sum(w) - sum(w y)) for a row, and
// likewise for a column. That is two multiply-adds per feature instead of three operations. For a pair that the
// expansion trusts, |x| + |y| < 2.5 |x - y|, so the sums' 15 eps grow to 37 of the 64 allowed.
#pragma once

#include <vector>

#include "pairs/contract.h"
#include "pairs/measures/centred.h"

namespace pairkit {

// Terms added in a register. A row's sum over the panel is at most 16 such chains, and a column's is passed on sooner.
inline constexpr int kRowChain = 16, kColumnChain = 24;

// Lanes run along the features.
template <class T>
__attribute__((noinline)) void expanded_rows(const Tile<T>& tile, Centred<T>& centred, const T* pull, T* to) {
  constexpr int lanes = kLanes<T>;
  const T* columns = centred.columns(tile);
  const int64_t d = tile.d, ld = tile.ld, stride = centred.stride();
  T* sums = centred.zeroed_rows(tile);
  for_groups<kStripVectors>(0, ceil_div(d, lanes), [&]<int Vectors>(int64_t vector) __attribute__((always_inline)) {
    for (int c = 0; c < tile.columns; c += kRowChain) {
      const int depth = std::min(kRowChain, tile.columns - c);
      const T* lines = columns + c * stride + vector * lanes;
      // Short lines so far apart defeat the hardware's prefetcher.
      for (int next = kRowChain; next < 2 * kRowChain; ++next) {
        PK_UNROLL
        for (int v = 0; v < Vectors; ++v) prefetch(lines, (next * stride + v * lanes) * sizeof(T));
      }
      for_groups<6>(0, tile.rows, [&]<int Rows>(int first) __attribute__((always_inline)) {
        tile.ahead.step();
        Vec<T> chain[Rows][Vectors] = {};
        add_outer_products(Scalars<T>{pull + first * ld + c, ld, 1}, lines, stride, depth, chain);
        add_block(chain, sums + first * stride + vector * lanes, stride);
      });
    }
  });
  for (int r = 0; r < tile.rows; ++r) {
    Vec<T> weights{};
    for (int c = 0; c < tile.ld; c += lanes) weights += load(pull + r * tile.ld + c);
    const Vec<T> weight = splat(sum_lanes(weights));
    // A tail spills into the next row, which is written afterwards.
    for (int64_t k = 0; k < d; k += lanes) {
      const Vec<T> half = mul_add(weight, load(centred.rows() + r * stride + k), -load(sums + r * stride + k));
      store(to + r * d + k, half + half);
    }
  }
}

// Lanes run across the columns.
template <class T>
__attribute__((noinline)) void expanded_columns(const Tile<T>& tile, const Centred<T>& centred, const T* pull, T* to) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>;
  const int64_t d = tile.d, ld = tile.ld, stride = centred.stride(), rows = tile.rows;
  for (int c = 0; c < ld; c += kStrip<T>) {
    for (int64_t first_row = 0; first_row < rows; first_row += kColumnChain) {
      const int64_t depth = std::min<int64_t>(kColumnChain, rows - first_row);
      const T *strip = centred.strips() + c * d, *x = centred.rows() + first_row * stride;
      const T* lines = pull + first_row * ld + c;
      V weights[kStripVectors] = {};
      for (int r = 0; r < depth; ++r) {
        PK_UNROLL
        for (int v = 0; v < kStripVectors; ++v) weights[v] += load(lines + r * ld + v * lanes);
      }
      for_groups<6>(0, d, [&]<int Count>(int64_t first) __attribute__((always_inline)) {
        tile.ahead.step();
        V total[Count][kStripVectors] = {};
        add_outer_products(Scalars<T>{x + first, 1, stride}, lines, ld, depth, total);
        PK_UNROLL
        for (int k = 0; k < Count; ++k) {
          PK_UNROLL
          for (int v = 0; v < kStripVectors; ++v) {
            const V half = mul_add(weights[v], load(strip + (first + k) * kStrip<T> + v * lanes), -total[k][v]);
            T* sum = to + (first + k) * ld + c + v * lanes;
            store(sum, mul_add(half, splat(T(2)), load(sum)));
          }
        }
      });
    }
  }
}

template <class T>
void contract_expanded(const Tile<T>& tile, Centred<T>& centred, const T* pull, const Partials<T>& to) {
  tile.ahead.pace(ceil_div(tile.d, 6) * (tile.ld / kStrip<T>)*ceil_div(tile.rows, kColumnChain));
  if (to.rows) expanded_rows(tile, centred, pull, to.rows);
  if (to.columns) expanded_columns(tile, centred, pull, to.columns);
}

// Adds the shares of some pairs, from their differences. A point's are totalled first, so its sum grows by one
// addition however many they are. The pairs come row by row, and are reordered.
template <class T>
void contract_pairs(const Tile<T>& tile, std::vector<Position>& pairs, const T* pull, const Partials<T>& to) {
  using V = Vec<T>;
  const int64_t d = tile.d, ld = tile.ld;
  const auto total_by = [&](int Position::* point, auto add) {
    for (auto run = pairs.begin(), end = run; run != pairs.end(); run = end) {
      end = std::find_if(run, pairs.end(), [&](Position at) { return at.*point != (*run).*point; });
      for (int64_t k = 0; k < d; k += kLanes<T>) {
        const int count = int(std::min<int64_t>(d - k, kLanes<T>));
        const auto read = [&](const T* from) {
          return count == kLanes<T> ? load(from + k) : load_first(from + k, count);
        };
        const auto share = [&](Position at) {
          return pull[at.r * ld + at.c] * (read(tile.x[at.r]) - read(tile.y[at.c]));
        };
        V total = share(*run), carry{};
        for (auto at = run + 1; at != end; ++at) add_compensated(total, carry, share(*at));
        add((*run).*point, k, count, total + total);
      }
    }
  };
  if (to.rows) {
    total_by(&Position::r, [&](int r, int64_t k, int count, V sum) {
      T* row = to.rows + r * d + k;
      store(row, load(row) + keep(lane_numbers<V>() < T(count), sum));
    });
  }
  if (!to.columns) return;
  std::ranges::sort(pairs, {}, [](Position at) { return at.c * kMaxSide + at.r; });
  total_by(&Position::c, [&](int c, int64_t k, int count, V sum) {
    for (int i = 0; i < count; ++i) to.columns[(k + i) * ld + c] -= sum[i];
  });
}

}  // namespace pairkit
