// The guarded expansion: |x - y|^2 = |x|^2 + |y|^2 - 2 x.y, at one multiply-add per feature instead of two
// operations. It cancels when the result is small beside the norms, so the points are centred first, and
// every pair that still cancels is recomputed from its differences. Backward expands and guards in the same way.
#pragma once

#include <vector>

#include "pairs/measures/allowance.h"
#include "pairs/products.h"

namespace pairkit {

template <class T>
class Expansion {
  using V = Vec<T>;
  static constexpr int kLanesOfT = kLanes<T>;
  // A pair is trusted above this share of |x|^2 + |y|^2. The dot product's 20 eps then grow to 40, of the 64
  // allowed.
  static constexpr T kTrusted = T(1) / 3;
  // Beyond one repair in this many pairs the direct tile is faster.
  static constexpr int kRepairShare = 16, kBackwardRepairShare = 24;
  // Beyond one doubtful pair in this many, the others cannot pay for them.
  static constexpr int kAdmitShare = 2;
  // So many parts of a dot product are added plainly, for 3.5 eps more.
  static constexpr int kPlainParts = 8;
  // Requests left to the direct path after such a failure: neighboring tiles usually fail too.
  static constexpr int kRest = 31;

 public:
  // Sums below `least` are not trusted either, nor points whose squared norm reaches `largest_norm`.
  Expansion(T least, T largest_norm) : least_(least), centred_(largest_norm) {}

  // Writes the squared distances or their roots to whole strips of `to`. Returns false if the tile is better
  // computed directly.
  bool evaluate(Tile<T>& tile, const Lines<T>& to, bool rooted) {
    if (forward_rest_.lasts(tile)) return false;
    centred_.update(tile, true);
    // A plane can hold its own partial sums.
    T* sums = to.stride == tile.ld ? to.first : tile.plane(plane_);
    const Finish finish{start_guard(tile), rooted, to};
    T* carries = tile.d > kPlainParts * kOuterDepth ? carries_.zeroed(tile.size()) : nullptr;
    tile.ahead.pace(tile.ld / kStrip<T> * ceil_div(tile.rows, Dot::rows) * ceil_div(tile.d, kOuterDepth));
    for (int64_t k = 0; k < tile.d; k += kOuterDepth) multiply(tile, k, sums, carries, finish);
    if (!list_doubtful(tile, kRepairShare)) return forward_rest_.start(), false;
    Reducer<T>::some(
        Squared{}, tile, int(doubtful_.size()), [next = doubtful_.data()]() mutable { return *next++; }, sums);
    repaired_.clear();
    for (const auto [r, c] : doubtful_) {
      const T sum = repaired_.emplace_back(sums[r * tile.ld + c]);
      to.first[r * to.stride + c] = rooted ? quick_root(splat(sum))[0] : sum;
    }
    for (T* line = to.first; line < to.first + tile.rows * to.stride && tile.columns < tile.ld; line += to.stride) {
      std::fill(line + tile.columns, line + tile.ld, line[tile.columns - 1]);
    }
    return true;
  }

  // The sums that evaluate() did not trust. Only these can have overflowed or underflowed.
  const std::vector<T>& repaired() const { return repaired_; }

  // Like contract(Squared{}, ...), given each pair's squared distance as `scale` times its value or that value's
  // square. Returns false if the tile is better done directly.
  bool differentiate(Tile<T>& tile, const T* value, T scale, bool rooted, const T* pull, Products<T>& to) {
    if (backward_rest_.lasts(tile)) return false;
    centred_.update(tile, false);
    const auto finite = [](const T* norms, int count) {
      return *std::max_element(norms, norms + count) < kInfinity<T>;
    };
    if (!finite(centred_.row_norms(), tile.rows) || !finite(centred_.column_norms(), tile.columns)) return false;
    const Guard guard = start_guard(tile);
    T* trusted = to.lines(tile);
    V steepest{};
    for (int r = 0, ld = tile.ld; r < tile.rows; ++r) {
      for (int c = 0; c < ld; c += kLanesOfT) {
        const V measured = load(value + r * ld + c), weight = load(pull + r * ld + c);
        const V squared = measured * (rooted ? measured : splat(scale)), bound = guard.bound(guard.norms(r, c));
        store(trusted + r * kOuterStride<T> + c, squared > bound ? weight : V{});
        guard.note(r, c, lanes_not_above(squared, bound) & lane_mask(weight != T(0)));
        steepest = greater(magnitude(weight), steepest);
      }
    }
    // The products add up a line of pulls, which can overflow though their terms do not.
    if (lane_mask(steepest > std::numeric_limits<T>::max() / kMaxSide)) return false;
    const bool are_listed = list_doubtful(tile, kAdmitShare);
    if (are_listed && !doubtful_.empty()) {
      const auto distance = [=](V measured) { return rooted ? measured : root(measured * scale); };
      allowance_.admit(tile, centred_, least_, value, distance, pull, trusted, doubtful_);
    }
    if (!are_listed || std::ssize(doubtful_) * kBackwardRepairShare > tile.rows * tile.columns)
      return allowance_.forget(), backward_rest_.start(), false;
    to.take(tile, centred_, doubtful_, pull);
    return true;
  }

 private:
  struct Rest {
    int64_t panel = -1;
    int left = 0;

    bool lasts(const Tile<T>& tile) {
      if (std::exchange(panel, tile.panel) != tile.panel) left = 0;
      return left > 0 && left--;
    }
    void start() { left = kRest; }
  };

  // Notes, for each vector of a plane, the lanes that are not trusted.
  struct Guard {
    const T *row_norms, *column_norms;
    T least;
    uint16_t* failures;
    int64_t vectors;  // in a line

    PK_INLINE Guard from(int r, unsigned c) const {
      return {row_norms + r, column_norms + c, least, failures + r * vectors + c / kLanesOfT, vectors};
    }
    PK_INLINE V norms(int r, int c) const { return row_norms[r] + load(column_norms + c); }
    PK_INLINE V bound(V norms) const { return mul_add(norms, splat(kTrusted), splat(least)); }
    PK_INLINE void note(int r, unsigned c, unsigned lanes) const { failures[r * vectors + c / kLanesOfT] = lanes; }
  };

  // Turns a register tile of dot products into distances.
  struct Finish {
    Guard guard;
    bool rooted;
    Lines<T> to;

    template <int Rows>
    PK_INLINE void operator()(V (&dots)[Rows][kStripVectors], int first, int c) const {
      // Copies, or each store would have them read again.
      const Guard own = guard.from(first, c);
      const int64_t stride = to.stride;
      T* line = to.first + first * stride + c;
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        PK_UNROLL
        for (int v = 0; v < kStripVectors; ++v) {
          const V norms = own.norms(r, v * kLanesOfT);
          dots[r][v] = mul_add(dots[r][v], splat(T(-2)), norms);
          // NaN and overflowed norms fail as well.
          own.note(r, v * kLanesOfT, lanes_not_above(dots[r][v], own.bound(norms)));
        }
      }
      if (rooted) return store_block(dots, line, stride, [](V squared) { return quick_root(squared); });
      store_block(dots, line, stride, [](V squared) { return squared; });
    }
  };

  // Adds the dot products of the features from `begin` on to the plane `sums`. After the last, `finish` takes them.
  __attribute__((noinline)) void multiply(const Tile<T>& tile, int64_t begin, T* sums, T* carries,
                                          const Finish& finish) const {
    const int64_t d = tile.d, depth = std::min<int64_t>(kOuterDepth, d - begin), ld = tile.ld;
    const bool is_last = begin + depth == d;
    for (int c = 0; c < ld; c += kStrip<T>) {
      const int rows = tile.rows_counted(c + kStrip<T>, Dot::rows);
      for (int r = rows; r < tile.rows && is_last; ++r)
        std::fill_n(finish.to.first + r * finish.to.stride + c, kStrip<T>, T(0));
      for_groups<Dot::rows>(0, rows, [&]<int Rows>(int first) __attribute__((always_inline)) {
        tile.ahead.step();
        V sums_of_part[Rows][kStripVectors], dots[Rows][kStripVectors];
        sum_outer_products(centred_.row(first, begin), centred_.strips() + c * d + begin * kStrip<T>, depth,
                           sums_of_part);
        PK_UNROLL
        for (int r = 0; r < Rows; ++r) {
          PK_UNROLL
          for (int v = 0; v < kStripVectors; ++v) dots[r][v] = sums_of_part[r][v];
        }
        if (begin > 0) add_earlier(dots, sums + first * ld + c, carries ? carries + first * ld + c : nullptr, ld);
        is_last ? finish(dots, first, c) : store_block(dots, sums + first * ld + c, ld, [](V sum) { return sum; });
      });
    }
  }

  template <int Rows>
  PK_INLINE static void add_earlier(V (&dots)[Rows][kStripVectors], const T* sums, T* carries, int64_t ld) {
    const auto each = [&](auto add) __attribute__((always_inline)) {
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        PK_UNROLL
        for (int v = 0; v < kStripVectors; ++v) add(dots[r][v], r * ld + v * kLanesOfT);
      }
    };
    if (!carries) return each([&](V& dot, int64_t at) { dot += load(sums + at); });
    each([&](V& dot, int64_t at) {
      V total = load(sums + at), carry = load(carries + at);
      add_compensated(total, carry, dot);
      dot = total, store(carries + at, carry);
    });
  }

  Guard start_guard(const Tile<T>& tile) {
    uint16_t* failures = failures_.zeroed(tile.size() / kLanesOfT + 4);
    return {centred_.row_norms(), centred_.column_norms(), least_, failures, tile.ld / kLanesOfT};
  }

  // Returns false if they are more than one in `share`.
  bool list_doubtful(const Tile<T>& tile, int share) {
    doubtful_.clear();
    const size_t most = tile.rows * tile.columns / share;
    const int vectors = tile.ld / kLanesOfT;
    for (int first = 0; first < tile.rows * vectors && doubtful_.size() <= most; first += 4) {
      uint64_t failed;
      for (std::memcpy(&failed, failures_.data() + first, sizeof failed); failed; failed &= failed - 1) {
        const int bit = std::countr_zero(failed), vector = first + bit / 16;
        const Position at{vector / vectors, vector % vectors * kLanesOfT + bit % 16};
        if (at.c < tile.columns) doubtful_.push_back(at);
      }
    }
    return doubtful_.size() <= most;
  }

  T least_;
  Centred<T> centred_;
  Allowance<T> allowance_;
  Rest forward_rest_, backward_rest_;
  Buffer<T> plane_, carries_;
  Buffer<uint16_t> failures_;
  std::vector<Position> doubtful_;
  std::vector<T> repaired_;
};

}  // namespace pairkit
