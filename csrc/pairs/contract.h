// The backward half of a core: weighs each pair's derivative and sums over rows, columns or both. It works
// from the differences themselves, so close pairs lose nothing, and one difference serves both sums.
//
// A pair whose pull is 0 adds 0, whatever its slope. Where a slope may not be finite, that takes a mask.
#pragma once

#include "pairs/reduce.h"

namespace pairkit {

// Where one tile's sums go. A null pointer is a sum that nobody asked for. Each has a vector of slack at its
// end. In Layout::kStacked, those of rows and columns are laid out like the points.
template <class T>
struct Partials {
  T* rows = nullptr;     // [row][feature]; overwritten
  T* columns = nullptr;  // [feature][ld] in Layout::kAcross, else [column][feature]; added to
  T* weights = nullptr;  // [feature]; overwritten
};

inline constexpr int kContractRows = kRegisters >= 32 ? 6 : 4;

template <class C, class V>
PK_INLINE V weight_slope(const C& core, V x, V y, V aux) {
  if constexpr (requires { core.weight_slope(x, y, aux); }) {
    return core.weight_slope(x, y, aux);
  } else {
    return core.term(x, y, aux);
  }
}

// Most cores have no slope_y, and the negation is cheapest when it is applied to the finished sum.
template <class C, class V>
inline constexpr int kColumnSign = requires(C core, V v) { core.slope_y(v, v, v); } ? 1 : -1;

template <class C, class V>
PK_INLINE V column_slope(const C& core, V x, V y, V aux) {
  if constexpr (kColumnSign<C, V> > 0) {
    return core.slope_y(x, y, aux);
  } else {
    return core.slope(x, y, aux);
  }
}

template <bool Masked, class V>
PK_INLINE V if_pulled(V pull, V slope) {
  return Masked ? keep(pull != Lane<V>(0), slope) : slope;
}

// Which sums a contraction makes. The last two find that out as they run.
enum class Sums { kRows, kColumns, kBoth, kAny, kAnyMasked };

// Rows from `first` on and features from `k` on, against the whole panel.
template <int Rows, int Features, Sums sums, class C, class T>
PK_INLINE void contract_block(const C& core, const Tile<T>& tile, const T* by_feature, int first, int64_t k,
                              const T* pull, const T* aux, const Partials<T>& to) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>;
  const int64_t ld = tile.ld, end = tile.columns;
  constexpr bool ToRows = sums != Sums::kColumns, ToColumns = sums != Sums::kRows, masked = sums == Sums::kAnyMasked;
  constexpr bool known = sums < Sums::kAny;
  const bool to_rows = ToRows && (known || to.rows), to_columns = ToColumns && (known || to.columns);
  V x[Features][Rows], row_sums[Features * Rows] = {};
  T gain[Features];
  PK_UNROLL
  for (int f = 0; f < Features; ++f) {
    gain[f] = tile.weights ? C::gain * tile.weights[k + f] : C::gain;
    PK_UNROLL
    for (int r = 0; r < Rows; ++r) x[f][r] = splat(tile.x[first + r][k + f]);
  }
  const int64_t begin = tile.first_counted(first) / lanes * lanes;
  for (int64_t c = begin; c < end; c += lanes) {
    V y[Features], column_sums[Features] = {};
    PK_UNROLL
    for (int f = 0; f < Features; ++f) y[f] = in_register(load(by_feature + (k + f) * ld + c));
    PK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const int64_t at = (first + r) * ld + c;
      const V weight = in_register(load(pull + at)), extra = C::has_aux ? load(aux + at) : V{};
      PK_UNROLL
      for (int f = 0; f < Features; ++f) {
        const V slope =
            to_rows || kColumnSign<C, V> < 0 ? if_pulled<masked>(weight, core.slope(x[f][r], y[f], extra)) : V{};
        if constexpr (ToRows) row_sums[f * Rows + r] = mul_add(weight, slope, row_sums[f * Rows + r]);
        if constexpr (ToColumns) {
          const V opposite = kColumnSign<C, V> > 0 && to_columns
                                 ? if_pulled<masked>(weight, column_slope(core, x[f][r], y[f], extra))
                                 : slope;
          column_sums[f] = mul_add(weight, opposite, column_sums[f]);
        }
      }
    }
    if (!to_columns) continue;
    PK_UNROLL
    for (int f = 0; f < Features; ++f) {
      T* sum = to.columns + (k + f) * ld + c;
      store(sum, mul_add(column_sums[f], splat(kColumnSign<C, V> * gain[f]), load(sum)));
    }
  }
  if (to_rows) {
    T totals[round_up(Features * Rows, lanes)];
    sum_each<Features * Rows>(row_sums, totals);
    PK_UNROLL
    for (int i = 0; i < Features * Rows; ++i) {
      to.rows[(first + i % Rows) * tile.d + k + i / Rows] = gain[i / Rows] * totals[i];
    }
  }
}

template <Sums sums, class C, class T>
__attribute__((noinline)) void contract_across(const C core, Tile<T>& tile, const T* pull, const T* aux,
                                               const Partials<T> to) {
  // Each feature reads the pulls again, so those of a band should stay in L1.
  constexpr int most = C::features, band = 24;
  const T* by_feature = tile.by_feature();
  tile.ahead.pace(ceil_div(tile.d, most) * ceil_div(tile.rows, kContractRows));
  for (int top = 0; top < tile.rows; top += band) {
    for_groups<most>(0, tile.d, [&]<int Features>(int64_t k) __attribute__((always_inline)) {
      for_groups<kContractRows>(top, std::min(top + band, tile.rows),
                                [&]<int Rows>(int first) __attribute__((always_inline)) {
                                  tile.ahead.step();
                                  contract_block<Rows, Features, sums>(core, tile, by_feature, first, k, pull, aux, to);
                                });
    });
  }
}

template <bool Masked, class C, class T>
void contract_weights_across(const C core, Tile<T>& tile, const T* pull, const T* aux, T* to) {
  using V = Vec<T>;
  const int ld = tile.ld;
  for (int64_t k = 0; k < tile.d; ++k) {
    const T* y = tile.by_feature() + k * ld;
    V total{};
    for_groups<kContractRows>(0, tile.rows, [&]<int Rows>(int first) __attribute__((always_inline)) {
      V x[Rows], sum[Rows] = {};
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) x[r] = splat(tile.x[first + r][k]);
      for (int c = 0; c < ld; c += kLanes<T>) {
        PK_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const int at = (first + r) * ld + c;
          const V weight = load(pull + at), extra = C::has_aux ? load(aux + at) : V{};
          sum[r] = mul_add(weight, if_pulled<Masked>(weight, weight_slope(core, x[r], load(y + c), extra)), sum[r]);
        }
      }
      PK_UNROLL
      for (int r = 1; r < Rows; ++r) sum[0] += sum[r];
      total += sum[0];
    });
    to[k] = sum_lanes(total);
  }
}

// Calls step(k, read, within) for each vector of features. `within` keeps a tail's lanes from spilling NaN into the
// next point's sums.
template <class T, class Step>
PK_INLINE void for_each_feature(int64_t d, Step step) {
  using V = Vec<T>;
  int64_t k = 0;
  for (; k + kLanes<T> <= d; k += kLanes<T>) step(k, [](const T* from) { return load(from); }, [](V v) { return v; });
  if (k == d) return;
  step(
      k, [&](const T* from) { return load_first(from, int(d - k)); },
      [&](V v) { return keep(lane_numbers<V>() < T(d - k), v); });
}

template <class C, class T>
void contract_along(const C core, Tile<T>& tile, const T* pull, const T* aux, const Partials<T> to) {
  using V = Vec<T>;
  const int64_t d = tile.d;
  if (to.rows) std::fill_n(to.rows, tile.x_count() * d, T(0));
  if (to.weights) std::fill_n(to.weights, d, T(0));
  for (int r = 0; r < tile.rows; ++r) {
    for (int c = 0; c < tile.columns; ++c) {
      const int row = tile.row_of(r, c), at = r * tile.ld + c;
      if (tile.masks ? pull[at] == 0 : tile.triangle && c < tile.diagonal(r)) continue;
      const T *x = tile.x[row], *y = tile.y[c], *weights = tile.weights;
      const V extra = C::has_aux ? splat(aux[at]) : V{}, weight = splat(pull[at]);
      const auto step = [&](int64_t k, auto read, auto within) __attribute__((always_inline)) {
        const V a = read(x + k), b = read(y + k);
        // The slope comes first, as a pull times a feature's weight may overflow where the gradient does not.
        const V scale = (weights ? read(weights + k) : splat(T(1))) * T(C::gain);
        const auto add = [&](T* sum, V term) { store(sum, load(sum) + within(term)); };
        if (to.rows) add(to.rows + row * d + k, weight * core.slope(a, b, extra) * scale);
        if (to.columns)
          add(to.columns + c * d + k, weight * column_slope(core, a, b, extra) * (T(kColumnSign<C, V>) * scale));
        if (to.weights) add(to.weights + k, weight * weight_slope(core, a, b, extra));
      };
      for_each_feature<T>(d, step);
    }
  }
}

// contract_along() for slopes that are finite and points without weights. Each sum that is loaded takes several pairs.
template <class C, class T>
__attribute__((noinline)) void contract_grid(const C core, const Tile<T>& tile, const T* pull, const T* aux,
                                             const Partials<T> to) {
  using V = Vec<T>;
  constexpr int kRows = 4, kColumns = 2;
  const int64_t d = tile.d;
  if (to.rows) std::fill_n(to.rows, tile.rows * d, T(0));
  for (int first = 0; first < tile.rows; first += kRows) {
    for (int left = tile.first_counted(first); left < tile.columns; left += kColumns) {
      // Past an edge, the last point comes again with a weight of 0.
      const auto row = [&](int r) { return std::min(first + r, tile.rows - 1); };
      const auto column = [&](int c) { return std::min(left + c, tile.columns - 1); };
      T weights[kRows][kColumns], extras[kRows][kColumns], *row_sums[kRows], *column_sums[kColumns];
      const T *x[kRows], *y[kColumns];
      bool is_pulled = false;
      PK_UNROLL
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int r = i / kColumns, c = i % kColumns, at = row(r) * tile.ld + column(c);
        weights[r][c] = row(r) == first + r && column(c) == left + c ? pull[at] * C::gain : 0;
        extras[r][c] = C::has_aux ? aux[at] : 0;
        x[r] = tile.x[row(r)], y[c] = tile.y[column(c)];
        row_sums[r] = to.rows ? to.rows + row(r) * d : nullptr,
        column_sums[c] = to.columns ? to.columns + column(c) * d : nullptr;
        is_pulled |= weights[r][c] != 0;
      }
      if (!is_pulled) continue;
      const auto step = [&](int64_t k, auto read, auto within) __attribute__((always_inline)) {
        V b[kColumns], down[kColumns] = {};
        PK_UNROLL
        for (int c = 0; c < kColumns; ++c) b[c] = read(y[c] + k);
        PK_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const V a = read(x[r] + k);
          V across{};
          PK_UNROLL
          for (int c = 0; c < kColumns; ++c) {
            const V weight = splat(weights[r][c]), extra = splat(extras[r][c]), slope = core.slope(a, b[c], extra);
            across = mul_add(weight, slope, across);
            down[c] = mul_add(weight, kColumnSign<C, V> < 0 ? slope : column_slope(core, a, b[c], extra), down[c]);
          }
          if (to.rows) store(row_sums[r] + k, load(row_sums[r] + k) + within(across));
        }
        PK_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          if (to.columns)
            store(column_sums[c] + k, load(column_sums[c] + k) + within(kColumnSign<C, V> < 0 ? -down[c] : down[c]));
        }
      };
      for_each_feature<T>(d, step);
    }
  }
}

template <class C, class T>
void contract_stacked(const C core, const Tile<T>& tile, const T* pull, const T* aux, const Partials<T> to) {
  using V = Vec<T>;
  const int64_t ld = tile.ld, size = tile.d * ld;
  if (to.rows) std::fill_n(to.rows, tile.stack.x_points * size, T(0));
  for (const auto [i, j] : tile.stack.pairs) {
    const T *xs = tile.stack.x + i * size, *ys = tile.stack.y + j * size;
    for (int64_t c = 0; c < ld; c += kLanes<T>) {
      const V weight = load(pull + c) * T(C::gain), extra = C::has_aux ? load(aux + c) : V{};
      const auto add = [&](T* sum, V factor, V slope) {
        store(sum, mul_add(factor, if_pulled<true>(weight, slope), load(sum)));
      };
      for (int64_t at = c; at < size; at += ld) {
        const V x = load(xs + at), y = load(ys + at), slope = core.slope(x, y, extra);
        if (to.rows) add(to.rows + i * size + at, weight, slope);
        if (to.columns)
          add(to.columns + j * size + at, T(kColumnSign<C, V>) * weight,
              kColumnSign<C, V> < 0 ? slope : column_slope(core, x, y, extra));
      }
    }
    pull += ld, aux += C::has_aux ? ld : 0;
  }
}

// `pull` is the plane of derivatives of the loss in each pair's total, already trimmed.
template <class C, class T>
void contract(const C& core, Tile<T>& tile, const T* pull, const Partials<T>& to, const T* aux = nullptr) {
  if (tile.layout == Layout::kStacked) return contract_stacked(core, tile, pull, aux, to);
  if constexpr (C::is_cheap || C::has_finite_slope) {
    const bool is_grid = tile.layout == Layout::kAlong && std::min(tile.rows, tile.columns) > 1 && !tile.weights;
    if (is_grid && (C::has_finite_slope || !tile.has_wild_points())) return contract_grid(core, tile, pull, aux, to);
  }
  if (tile.layout != Layout::kAcross) return contract_along(core, tile, pull, aux, to);
  // A cheap core is finite at tame points, and would notice the mask.
  if constexpr (C::is_cheap) {
    if (!tile.masks || !tile.has_wild_points()) {
      if (to.rows && to.columns) contract_across<Sums::kBoth>(core, tile, pull, aux, to);
      if (to.rows && !to.columns) contract_across<Sums::kRows>(core, tile, pull, aux, to);
      if (!to.rows && to.columns) contract_across<Sums::kColumns>(core, tile, pull, aux, to);
      if (to.weights) contract_weights_across<false>(core, tile, pull, aux, to.weights);
      return;
    }
  }
  constexpr Sums sums = C::has_finite_slope ? Sums::kAny : Sums::kAnyMasked;
  if (to.rows || to.columns) contract_across<sums>(core, tile, pull, aux, to);
  if constexpr (C::takes_weights) {
    if (to.weights) contract_weights_across<true>(core, tile, pull, aux, to.weights);
  }
}

}  // namespace pairkit
