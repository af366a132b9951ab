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

// What the register tiles read. The guarded expansion substitutes centred copies for the tile's own points.
template <class T>
struct Packed {
  const T* const* x;
  const T* strips;
  const T* weights;
};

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

// Leaves finished totals in the plane. The alternative is a function of (totals, first row, first column).
struct InPlane {};

// The register tile at (r, c), over features [begin, end).
template <int Rows, bool Weighted, class C, class T, class Close>
PK_INLINE void reduce_block(const C& core, const Tile<T>& tile, const Packed<T>& packed, int r, int c, int64_t begin,
                            int64_t end, const T* aux, T* out, const Close& close) {
  using V = Vec<T>;
  const int ld = tile.ld;
  const T *x[Rows], *strip = packed.strips + c * tile.d;
  PK_UNROLL
  for (int i = 0; i < Rows; ++i) x[i] = packed.x[r + i];
  out += r * ld + c;
  if constexpr (C::has_aux) aux += r * ld + c;
  for (int64_t chain = begin; chain < end; chain += kChain) {
    tile.ahead.step();
    V total[Rows][kStripVectors] = {};
    add_chain<Rows, Weighted>(core, x, strip, packed.weights, chain, std::min(chain + kChain, end), aux, ld, total);
    if (chain > begin) {
      PK_UNROLL
      for (int i = 0; i < Rows; ++i) {
        PK_UNROLL
        for (int v = 0; v < kStripVectors; ++v)
          total[i][v] = C::combine(total[i][v], load(out + i * ld + v * kLanes<T>));
      }
    }
    if constexpr (!std::is_same_v<Close, InPlane>) {
      if (chain + kChain >= end) return close(total, r, c);
    }
    store_block(total, out, ld, [](V sum) { return sum; });
  }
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
    int c = tile.triangle ? int(std::max<int64_t>(tile.diagonal(first), 0)) / half * half : 0;
    for (int r = 0; r < Rows && c > 0; ++r) std::fill_n(line + r * to.stride, c, T(0));
    while (c < to.columns) {
      const bool narrow = c % kStrip<T> || c + half >= to.columns;
      c += narrow ? block.template operator()<kStripVectors / 2>(c) : block.template operator()<kStripVectors>(c);
    }
  });
  return finish;
}

// Totals four pairs at once, which hides the latency of the additions.
template <bool Weighted, class C, class T>
PK_INLINE void reduce_four(const C& core, const T* const* x, const T* const* y, const T* weights, int64_t d,
                           int64_t ahead, bool streams_x, const T* aux, T* out) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>;
  V total[4] = {}, carry[4] = {};
  for (int64_t chain = 0; chain < d; chain += kLaneChain * lanes) {
    V sum[4] = {};
    const auto step = [&](int64_t k, auto read) __attribute__((always_inline)) {
      const V weight = Weighted ? read(weights + k) : V{};
      PK_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (ahead) prefetch((streams_x ? x[i] : y[i]) + k, ahead);
        const V extra = C::has_aux ? splat(aux[i]) : V{};
        sum[i] = add_feature<Weighted>(core, sum[i], read(x[i] + k), read(y[i] + k), extra, weight);
      }
    };
    const int64_t end = std::min(chain + kLaneChain * lanes, d);
    int64_t k = chain;
    for (; k + lanes <= end; k += lanes) step(k, [](const T* from) { return load(from); });
    if (k < end) step(k, [&](const T* from) { return load_first(from, int(end - k)); });
    PK_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (chain == 0 || !C::sums) {
        total[i] = C::combine(total[i], sum[i]);
      } else {
        add_compensated(total[i], carry[i], sum[i]);
      }
    }
  }
  T totals[round_up(4, lanes)];
  if constexpr (C::sums) sum_each<4>(total, totals);
  PK_UNROLL
  for (int i = 0; i < 4; ++i) out[i] = C::sums ? totals[i] : fold_lanes(total[i], C::template combine<V>);
}

struct Position {
  int r, c;
};

template <class T>
class Reducer {
 public:
  // Fills the plane `out`. Pairs below the diagonal of a triangle may be given 0.
  template <class C>
  void reduce(const C& core, Tile<T>& tile, T* out, const T* aux = nullptr) {
    if (tile.layout == Layout::kAcross)
      return across(core, tile, {tile.x.data(), tile.strips(), tile.weights}, out, aux);
    const auto start = [&](int r) { return tile.triangle ? int(std::max<int64_t>(tile.diagonal(r), 0)) : 0; };
    int count = 0;
    for (int r = 0; r < tile.rows; ++r) {
      std::fill_n(out + r * tile.ld, start(r), T(0));
      count += tile.columns - start(r);
    }
    Position at{0, start(0) - 1};
    const auto next = [&] {
      return at = at.c + 1 < tile.columns ? Position{at.r, at.c + 1} : Position{at.r + 1, start(at.r + 1)};
    };
    some(core, tile, count, next, out, aux);
    for (T* line = out; line < out + tile.size(); line += tile.ld) {
      std::fill(line + tile.columns, line + tile.ld, line[tile.columns - 1]);
    }
  }

  // Gives the totals to `close` while they are in registers, if they can be. `out` is then scratch.
  template <class C, class Close>
  void across_into(const C& core, const Tile<T>& tile, const Packed<T>& packed, T* out, const Close& close) {
    if (tile.d <= kDepth) return across_depth<false>(core, tile, packed, 0, nullptr, out, close);
    across(core, tile, packed, out);
    for (int r = 0; r < tile.rows; ++r) {
      for (int c = 0; c < tile.ld; c += kStrip<T>) {
        Vec<T> total[1][kStripVectors];
        PK_UNROLL
        for (int v = 0; v < kStripVectors; ++v) total[0][v] = load(out + r * tile.ld + c + v * kLanes<T>);
        close(total, r, c);
      }
    }
  }

  template <class C>
  void across(const C& core, const Tile<T>& tile, const Packed<T>& packed, T* out, const T* aux = nullptr) {
    const auto pass = [&](int64_t begin, T* to) {
      if constexpr (C::takes_weights) {
        if (packed.weights) return across_depth<true>(core, tile, packed, begin, aux, to);
      }
      across_depth<false>(core, tile, packed, begin, aux, to);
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
        reduce_four<C::takes_weights>(core, x, y, tile.weights, tile.d, ahead, streams_x, extra, totals);
      } else {
        reduce_four<false>(core, x, y, tile.weights, tile.d, ahead, streams_x, extra, totals);
      }
      PK_UNROLL
      for (int i = 0; i < 4; ++i) out[index[i]] = totals[i];
    }
  }

 private:
  // Not inlined, so that the register tile has the registers to itself.
  template <bool Weighted, class C, class Close = InPlane>
  __attribute__((noinline)) static void across_depth(const C core, const Tile<T>& tile, const Packed<T> packed,
                                                     int64_t begin, const T* aux, T* out, const Close close = {}) {
    constexpr int most = Weighted ? std::min(C::rows, 4) : C::rows;
    const int64_t end = std::min(begin + kDepth, tile.d);
    const int ld = tile.ld;
    tile.ahead.pace(ld / kStrip<T> * ceil_div(tile.rows, most) * ceil_div(tile.d, kChain));
    for (int c = 0; c < ld; c += kStrip<T>) {
      int rows = tile.rows;
      if (tile.crosses_diagonal()) {
        rows = int(std::clamp<int64_t>(round_up(c + kStrip<T> - tile.diagonal(0), most), 0, rows));
        for (int r = rows; r < tile.rows; ++r) std::fill_n(out + r * ld + c, kStrip<T>, T(0));
      }
      for_groups<most>(0, rows, [&]<int Rows>(int r) __attribute__((always_inline)) {
        reduce_block<Rows, Weighted>(core, tile, packed, r, c, begin, end, aux, out, close);
      });
    }
  }

  Buffer<T> part_, carries_;
};

}  // namespace pairkit
