// Totals a core over the features, for every pair of a tile.
//
// Summation decides the accuracy: rows that are constant, binary or have one large feature round the same way
// at every step. So no plain chain of additions is longer than the constants below, and beyond them it is
// compensated.
#pragma once

#include "pairs/cores.h"
#include "pairs/tile.h"

namespace pairkit {

inline constexpr int kChain = 32;          // terms added in a register: up to 15.5 eps
inline constexpr int kDepth = 8 * kChain;  // chains added in a plane: 3.5 eps more
inline constexpr int kLaneChain = 16;      // terms added in one lane, when lanes run along the features

template <bool Weighted, class C, class V>
PK_INLINE V add_feature(const C& core, V total, V x, V y, V aux, V weight) {
  if constexpr (Weighted) {
    return mul_add(weight, core.term(x, y, aux), total);
  } else if constexpr (requires { core.add_term(total, x, y); }) {
    return core.add_term(total, x, y);
  } else {
    return C::combine(total, core.term(x, y, aux));
  }
}

// Calls body<Count>(first) on groups of at most Most rows or features that cover [begin, end).
template <int Most, class Body>
PK_INLINE void for_groups(int64_t begin, int64_t end, Body body) {
  for (; begin + Most <= end; begin += Most) body.template operator()<Most>(begin);
  if constexpr (Most > 1) for_groups<(Most > 2 ? 2 : 1)>(begin, end, body);
}

// One register tile's totals over features [begin, end), which are at most one chain.
template <int Rows, bool Weighted, class C, class T, int Vectors>
PK_INLINE void add_chain(const C& core, const T* const* x, const T* strip, const T* weights, int64_t begin, int64_t end,
                         const T* aux, int ld, Vec<T> (&total)[Rows][Vectors]) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>;
  int64_t k = begin;
  do {
    V y[Vectors];
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) y[v] = load(strip + k * kStrip<T> + v * lanes);
    const V weight = Weighted ? splat(weights[k]) : V{};
    PK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const V feature = splat(x[r][k]);
      PK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const V extra = C::has_aux ? load(aux + r * ld + v * lanes) : V{};
        total[r][v] = add_feature<Weighted>(core, total[r][v], feature, y[v], extra, weight);
      }
    }
  } while (++k < end);
}

// Stores finish(total) for each vector of a register tile.
template <int Rows, int Vectors, class T, class Finish>
PK_INLINE void store_block(Vec<T> (&total)[Rows][Vectors], T* line, int64_t stride, Finish finish) {
  PK_UNROLL
  for (int r = 0; r < Rows; ++r, line += stride) {
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) store<T>(line + v * kLanes<T>, finish(total[r][v]));
  }
}

// The register tile at (r, c), over features [begin, end).
template <int Rows, bool Weighted, class C, class T>
PK_INLINE void reduce_block(const C& core, const Tile<T>& tile, const T* strips, int r, int c, int64_t begin,
                            int64_t end, const T* aux, T* out) {
  using V = Vec<T>;
  const int ld = tile.ld;
  const T *x[Rows], *strip = strips + c * tile.d;
  PK_UNROLL
  for (int i = 0; i < Rows; ++i) x[i] = tile.x[r + i];
  out += r * ld + c;
  if constexpr (C::has_aux) aux += r * ld + c;
  for (int64_t chain = begin; chain < end; chain += kChain) {
    tile.ahead.step();
    V total[Rows][kStripVectors] = {};
    add_chain<Rows, Weighted>(core, x, strip, tile.weights, chain, std::min(chain + kChain, end), aux, ld, total);
    if (chain > begin) {
      PK_UNROLL
      for (int i = 0; i < Rows; ++i) {
        PK_UNROLL
        for (int v = 0; v < kStripVectors; ++v)
          total[i][v] = C::combine(total[i][v], load(out + i * ld + v * kLanes<T>));
      }
    }
    store_block(total, out, ld, [](V sum) { return sum; });
  }
}

// Up to here a panel stays in L1.
inline constexpr int kNarrowWidth = 12;

// Fills the plane `out` for so few features that the bookkeeping of reduce_block() would cost as much as the
// core.
template <bool Weighted, class C, class T>
__attribute__((noinline)) void reduce_narrow(const C core, Tile<T>& tile, T* out) {
  const T *strips = tile.strips(), *weights = tile.weights;
  const int64_t d = tile.d, ld = tile.ld;
  tile.ahead.pace(ceil_div(tile.rows, 4) * ceil_div(ld, 4 * kStrip<T>));
  for_groups<4>(0, tile.rows, [&]<int Rows>(int first) __attribute__((always_inline)) {
    const T* x[Rows];
    PK_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = tile.x[first + r];
    T* line = out + first * ld;
    int64_t c = tile.first_counted(first) / kStrip<T> * kStrip<T>;
    for (int r = 0; r < Rows && c > 0; ++r) std::fill_n(line + r * ld, c, T(0));
    for (; c < ld; c += kStrip<T>) {
      if (c % (4 * kStrip<T>) == 0) tile.ahead.step();
      Vec<T> total[Rows][kStripVectors] = {};
      add_chain<Rows, Weighted, C, T>(core, x, strips + c * d, weights, 0, d, nullptr, 0, total);
      store_block(total, line + c, ld, [](Vec<T> sum) { return sum; });
    }
  });
}

// Whether reduce_fused() can do such tiles.
constexpr bool fuses(Layout layout, int64_t d, bool weighted) {
  return layout == Layout::kAcross && d <= kChain && !weighted;
}

// With one chain of features, a pass over a plane costs as much as the core. So this finishes each total in its
// register and stores it once, line by line; the arithmetic, the finish and the stores then overlap. `finish` may
// keep state, and is returned. Pairs below the diagonal of a triangle may be given 0.
template <class C, class T, class Finish>
__attribute__((noinline)) Finish reduce_fused(const C core, Tile<T>& tile, Finish finish, const Lines<T> to) {
  constexpr int most = 4;
  const T* strips = tile.strips();
  const int64_t d = tile.d;
  tile.ahead.pace(ceil_div(tile.rows, most) * ceil_div(to.columns, kStrip<T>));
  for_groups<most>(0, tile.rows, [&]<int Rows>(int first) __attribute__((always_inline)) {
    const T* x[Rows];
    PK_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = tile.x[first + r];
    T *line = to.first + first * to.stride, tail[Rows * kStrip<T>];
    const auto block = [&]<int Vectors>(int c) __attribute__((always_inline)) {
      constexpr int width = Vectors * kLanes<T>, bytes = width * sizeof(T);
      tile.ahead.step();
      Vec<T> total[Rows][Vectors] = {};
      const T* strip = strips + c / kStrip<T> * kStrip<T> * d + c % kStrip<T>;
      add_chain<Rows, false, C, T>(core, x, strip, nullptr, 0, d, nullptr, 0, total);
      PK_UNROLL
      for (int i = 0; i < Rows * bytes; i += 64) {
        prefetch(line + c, (most + i / bytes) * to.stride * sizeof(T) + i % bytes);
      }
      const bool whole = c + width <= to.columns;
      store_block(total, whole ? line + c : tail, whole ? to.stride : width, [&](Vec<T> sum) { return finish(sum); });
      for (int r = 0; r < Rows && !whole; ++r) copy_run(tail + r * width, to.columns - c, line + r * to.stride + c);
      return width;
    };
    // Half a strip at either end spares small matrices much of their padding.
    constexpr int half = kStrip<T> / 2;
    int c = tile.first_counted(first) / half * half;
    for (int r = 0; r < Rows && c > 0; ++r) std::fill_n(line + r * to.stride, c, T(0));
    while (c < to.columns) {
      const bool narrow = c % kStrip<T> || c + half >= to.columns;
      c += narrow ? block.template operator()<kStripVectors / 2>(c) : block.template operator()<kStripVectors>(c);
    }
  });
  return finish;
}

// Totals several pairs at once, which hides the latency of the additions. Pair i is x[i % Xs] against y[i / (Count /
// Ys)], and has the same bits in any such group.
template <int Count, int Xs, int Ys, bool Weighted, class C, class T>
PK_INLINE void reduce_along(const C& core, const T* const* x, const T* const* y, const T* weights, int64_t d,
                            int64_t ahead, bool streams_x, const T* aux, T* out) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>;
  V total[Count], carry[Count];
  int64_t chain = 0;
  do {
    V sum[Count] = {};
    const auto step = [&](int64_t k, auto read) __attribute__((always_inline)) {
      const V weight = Weighted ? read(weights + k) : V{};
      V columns[Ys];
      PK_UNROLL
      for (int j = 0; j < Ys; ++j) columns[j] = read(y[j] + k);
      PK_UNROLL
      for (int r = 0; r < Xs; ++r) {
        const V row = read(x[r] + k);
        if constexpr (Xs == Ys) {
          if (ahead) prefetch((streams_x ? x[r] : y[r]) + k, ahead);
        }
        PK_UNROLL
        for (int i = r; i < Count; i += Xs) {
          const V extra = C::has_aux ? splat(aux[i]) : V{};
          sum[i] = add_feature<Weighted>(core, sum[i], row, columns[i / (Count / Ys)], extra, weight);
        }
      }
    };
    const int64_t end = std::min(chain + kLaneChain * lanes, d);
    int64_t k = chain;
    for (; k + lanes <= end; k += lanes) step(k, [](const T* from) { return load(from); });
    if (k < end) step(k, [&](const T* from) { return load_first(from, int(end - k)); });
    PK_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (chain == 0) {
        total[i] = sum[i], carry[i] = V{};
      } else if constexpr (C::sums) {
        add_compensated(total[i], carry[i], sum[i]);
      } else {
        total[i] = C::combine(total[i], sum[i]);
      }
    }
  } while ((chain += kLaneChain * lanes) < d);
  T totals[round_up(Count, lanes)];
  if constexpr (C::sums) sum_each<Count>(total, totals);
  PK_UNROLL
  for (int i = 0; i < Count; ++i) out[i] = C::sums ? totals[i] : fold_lanes(total[i], C::template combine<V>);
}

// The bits of reduce_along() for D features of a core of x - y, where lanes run across pairs and gap(k) is x - y.
template <int D, class C, class Gap>
PK_INLINE auto total_as_along(const C& core, Gap gap) {
  using V = decltype(gap(0));
  constexpr int kSums = std::min(D, kLanes<Lane<V>>);
  V sums[kSums];
  PK_UNROLL
  for (int k = 0; k < D; ++k) {
    sums[k % kSums] = k < kSums ? core.term(gap(k), V{}, V{}) : core.add_term(sums[k % kSums], gap(k), V{});
  }
  PK_UNROLL
  for (int step = 1; step < kSums; step *= 2) {
    PK_UNROLL
    for (int k = 0; k + step < kSums; k += 2 * step) sums[k] += sums[k + step];
  }
  return sums[0];
}

// Fills the plane `out` in Layout::kAlong. Each point that is loaded serves several pairs.
template <class C, class T>
__attribute__((noinline)) void reduce_grid(const C core, const Tile<T>& tile, T* out) {
  constexpr int kXs = 4, kYs = 2;
  // The side that has more points gives four of them.
  const bool turned = tile.columns > tile.rows;
  const int rows = turned ? kYs : kXs, columns = turned ? kXs : kYs;
  for (int r = 0; r < tile.rows; r += rows) {
    for (int c = tile.first_counted(r); c < tile.columns; c += columns) {
      const T *x[kXs], *y[kXs];
      PK_UNROLL
      for (int i = 0; i < kXs; ++i)
        x[i] = tile.x[std::min(r + i, tile.rows - 1)], y[i] = tile.y[std::min(c + i, tile.columns - 1)];
      T totals[kXs * kYs];
      reduce_along<kXs * kYs, kXs, kYs, false, C, T>(core, turned ? y : x, turned ? x : y, nullptr, tile.d, 0, false,
                                                     nullptr, totals);
      PK_UNROLL
      for (int i = 0; i < kXs * kYs; ++i) {
        const int line = r + (turned ? i / kXs : i % kXs), column = c + (turned ? i % kXs : i / kXs);
        if (line < tile.rows && column < tile.columns) out[line * tile.ld + column] = totals[i];
      }
    }
  }
}

// Fills the plane `out` in Layout::kStacked, for up to kDepth features.
template <class C, class T>
__attribute__((noinline)) void reduce_stacked(const C core, const Tile<T>& tile, T* out, const T* aux) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>;
  const int64_t d = tile.d, ld = tile.ld;
  for (const auto [i, j] : tile.stack.pairs) {
    for (int64_t chain = 0; chain < d; chain += kChain) {
      const T *x = tile.stack.x + (i * d + chain) * ld, *y = tile.stack.y + (j * d + chain) * ld;
      const int64_t end = std::min<int64_t>(kChain, d - chain) * ld;
      for (int64_t c = 0; c < ld; c += 2 * lanes) {
        V total[2] = {};
        for (int64_t at = c; at < end; at += ld) {
          PK_UNROLL
          for (int v = 0; v < 2; ++v) {
            const V extra = C::has_aux ? load(aux + c + v * lanes) : V{};
            total[v] =
                add_feature<false>(core, total[v], load(x + at + v * lanes), load(y + at + v * lanes), extra, V{});
          }
        }
        PK_UNROLL
        for (int v = 0; v < 2; ++v)
          store(out + c + v * lanes, chain ? C::combine(total[v], load(out + c + v * lanes)) : total[v]);
      }
    }
    out += ld, aux += C::has_aux ? ld : 0;
  }
}

template <class T>
class Reducer {
 public:
  // Fills the plane `out`. Pairs below the diagonal of a triangle may be given 0.
  template <class C>
  void reduce(const C& core, Tile<T>& tile, T* out, const T* aux = nullptr) {
    if (tile.layout == Layout::kAcross) return across(core, tile, tile.strips(), out, aux);
    if (tile.layout == Layout::kStacked) return reduce_stacked(core, tile, out, aux);
    int count = 0;
    for (int r = 0; r < tile.rows; ++r) {
      std::fill_n(out + r * tile.ld, tile.first_counted(r), T(0));
      count += tile.columns - tile.first_counted(r);
    }
    Position at{0, tile.first_counted(0) - 1};
    const auto next = [&] {
      return at = at.c + 1 < tile.columns ? Position{at.r, at.c + 1} : Position{at.r + 1, tile.first_counted(at.r + 1)};
    };
    const bool is_grid = C::waits_for_loads && std::min(tile.rows, tile.columns) > 1 && !tile.weights;
    if constexpr (C::waits_for_loads) {
      if (is_grid) reduce_grid(core, tile, out);
    }
    if (!is_grid) some(core, tile, count, next, out, aux);
    for (T* line = out; line < out + tile.size(); line += tile.ld) {
      std::fill(line + tile.columns, line + tile.ld, line[tile.columns - 1]);
    }
  }

  template <class C>
  void across(const C& core, const Tile<T>& tile, const T* strips, T* out, const T* aux = nullptr) {
    const auto pass = [&](int64_t begin, T* to) {
      if constexpr (C::takes_weights) {
        if (tile.weights) return across_depth<true>(core, tile, strips, begin, aux, to);
      }
      across_depth<false>(core, tile, strips, begin, aux, to);
    };
    pass(0, out);
    if (tile.d <= kDepth) return;
    T *part = tile.plane(part_), *carries = carries_.zeroed(tile.size());
    for (int64_t begin = kDepth; begin < tile.d; begin += kDepth) {
      pass(begin, part);
      for (int i = 0, size = tile.size(); i < size; i += kLanes<T>) {
        Vec<T> total = load(out + i), carry = load(carries + i);
        if constexpr (C::sums) add_compensated(total, carry, load(part + i));
        if constexpr (!C::sums) total = C::combine(total, load(part + i));
        store(out + i, total);
        store(carries + i, carry);
      }
    }
  }

  // Fills only `count` positions of the plane, which next() gives one by one.
  template <class C, class Next>
  static void some(const C& core, Tile<T>& tile, int count, Next next, T* out, const T* aux = nullptr) {
    // Four short streams defeat the hardware's prefetcher, which matters where each point is read only once or twice.
    const bool streams_x = tile.columns <= 4 && tile.rows > tile.columns;
    const bool streams = streams_x ? tile.x.gapless() : tile.rows == 1 && tile.y.gapless();
    const int64_t ahead = streams ? std::max<int64_t>(4 * tile.d * sizeof(T), 4096) : 0;
    for (int done = 0; done < count; done += 4) {
      const T *x[4], *y[4];
      T extra[4] = {}, totals[4];
      int index[4];
      Position at{};
      PK_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (done + i < count) at = next();
        x[i] = tile.x[tile.row_of(at.r, at.c)];
        y[i] = tile.y[at.c];
        index[i] = at.r * tile.ld + at.c;
        if constexpr (C::has_aux) extra[i] = aux[index[i]];
      }
      if (C::takes_weights && tile.weights) {
        reduce_along<4, 4, 4, C::takes_weights>(core, x, y, tile.weights, tile.d, ahead, streams_x, extra, totals);
      } else {
        reduce_along<4, 4, 4, false>(core, x, y, tile.weights, tile.d, ahead, streams_x, extra, totals);
      }
      PK_UNROLL
      for (int i = 0; i < 4; ++i) out[index[i]] = totals[i];
    }
  }

 private:
  // Not inlined, so that the register tile has the registers to itself.
  template <bool Weighted, class C>
  __attribute__((noinline)) static void across_depth(const C core, const Tile<T>& tile, const T* strips, int64_t begin,
                                                     const T* aux, T* out) {
    constexpr int most = Weighted ? std::min(C::rows, 4) : C::rows;
    const int64_t end = std::min(begin + kDepth, tile.d);
    const int ld = tile.ld;
    tile.ahead.pace(ld / kStrip<T> * ceil_div(tile.rows, most) * ceil_div(tile.d, kChain));
    for (int c = 0; c < ld; c += kStrip<T>) {
      const int rows = tile.rows_counted(c + kStrip<T>, most);
      for (int r = rows; r < tile.rows; ++r) std::fill_n(out + r * ld + c, kStrip<T>, T(0));
      for_groups<most>(0, rows, [&]<int Rows>(int r) __attribute__((always_inline)) {
        reduce_block<Rows, Weighted>(core, tile, strips, r, c, begin, end, aux, out);
      });
    }
  }

  Buffer<T> part_, carries_;
};

}  // namespace pairkit
