#include "pairs/search/spread.h"

namespace pairkit {
namespace {

// Differences are multiplied by one of these, so that the largest square of the time neither overflows nor underflows.
// That only ever falls, so each is taken up at most once.
template <class T>
constexpr T kScales[] = {sizeof(T) == 4 ? T(0x1p-70) : T(0x1p-530), 1, sizeof(T) == 4 ? T(0x1p100) : T(0x1p600)};
template <class T>
constexpr T kLeastFarthest = sizeof(T) == 4 ? T(0x1p-100) : T(0x1p-960);

template <class V>
PK_INLINE Lane<V> greatest_lane(V v) {
  return fold_lanes(v, [](V a, V b) { return greater(a, b); });
}

}  // namespace

template <class T>
int64_t Spread<T>::choose(const Matrix& points, int64_t count, int64_t d, const Crew& crew, std::span<int64_t> chosen) {
  Distinct rows;
  rows.reset(count, d_ = d);
  tree_.build(rows, points, Reading::kValues, d, nullptr, crew);
  build_levels();
  Row* numbers = rows_.zeroed(round_up(count, kLeaf));
  uint32_t* places = places_.reserve(count);
  for (int64_t place = 0; place < count; ++place) places[numbers[place] = tree_.numbers()[place]] = uint32_t(place);
  met_ = 0;
  int scale = 1;
  size_t done = 1;
  Choice next = restart(kScales<T>[scale], chosen.first(done));
  if (next.square == kInfinity<T>) next = restart(kScales<T>[--scale], chosen.first(done));
  for (int64_t polled = 0; done < chosen.size();) {
    while (next.square < kLeastFarthest<T> && scale < 2) next = restart(kScales<T>[++scale], chosen.first(done));
    if (next.square <= 0) break;
    next = take(chosen[done++] = next.row);
    if (met_ > polled + (1 << 18)) polled = met_, crew.team.advance(0);
  }
  if (done < chosen.size()) add_rest(count, done, chosen);
  return met_;
}

template <class T>
void Spread<T>::build_levels() {
  padded_ = round_up(tree_.count(), kLeaf);
  for (top_ = 0;; ++top_) {
    if (std::ssize(levels_) == top_) levels_.emplace_back();
    Level& level = levels_[top_];
    level.count = top_ == 0 ? ceil_div(padded_, kBucket) : ceil_div(levels_[top_ - 1].count, kWays);
    const int64_t room = round_up(std::max<int64_t>(level.count, 1), kWays);
    T* boxes = level.boxes.reserve(room * 2 * d_);
    level.farthest.reserve(room), level.rows.zeroed(room);
    for (int64_t i = 0; i < room; ++i) {
      // The spare ones repeat the last.
      const int64_t source = std::min(i, level.count - 1);
      T box[2 * kWidestTree] = {};
      if (top_ == 0 && source >= 0) tree_.find_box(source * kBucket, std::min((source + 1) * kBucket, padded_), box);
      for (int64_t k = 0; k < d_ && top_ > 0; ++k) {
        const T* sides = levels_[top_ - 1].boxes.data() + (source * d_ + k) * 2 * kWays;
        box[2 * k] = -greatest_lane(-load(sides)), box[2 * k + 1] = greatest_lane(load(sides + kWays));
      }
      for (int64_t side = 0; side < 2 * d_; ++side) boxes[(i / kWays * 2 * d_ + side) * kWays + i % kWays] = box[side];
    }
    if (level.count <= kWays) return;
  }
}

// Measures from those chosen again.
template <class T>
auto Spread<T>::restart(T scale, std::span<const int64_t> chosen) -> Choice {
  scale_ = scale;
  std::fill_n(std::fill_n(nearest_.reserve(padded_), tree_.count(), kInfinity<T>), padded_ - tree_.count(), T(-1));
  for (int level = 0; level <= top_; ++level) {
    const int64_t count = levels_[level].count, room = round_up(std::max<int64_t>(count, 1), kWays);
    std::fill_n(std::fill_n(levels_[level].farthest.data(), count, kInfinity<T>), room - count, T(-1));
  }
  Choice next{};
  for (const int64_t row : chosen) next = take(row);
  return next;
}

template <class T>
PK_INLINE auto Spread<T>::best_of(V squares, Rows rows) -> Choice {
  const T farthest = greatest_lane(squares);
  const Rows tied = squares == farthest ? rows : splat(std::numeric_limits<Row>::max());
  return {farthest, fold_lanes(tied, [](Rows a, Rows b) { return lesser(a, b); })};
}

// A point that holds NaN is NaN throughout, and comes near nothing.
template <class T>
auto Spread<T>::take(int64_t row) -> Choice {
  const int64_t place = places_.data()[row];
  if (place < padded_) nearest_.data()[place] = -1;
  for (int64_t k = 0; k < d_; ++k) newest_[k] = splat(tree_.feature(k)[place]);
  return update(top_, 0);
}

// A box's bound has the formula of a point's distance, so rounding keeps it at or below that.
template <class T>
auto Spread<T>::update(int level, int64_t group) -> Choice {
  const T* sides = levels_[level].boxes.data() + group * 2 * d_ * kWays;
  T* known = levels_[level].farthest.data() + group * kWays;
  Row* known_rows = levels_[level].rows.data() + group * kWays;
  V bounds{}, farthest = load(known);
  Rows rows = load(known_rows);
  for (int64_t k = 0; k < d_; ++k, sides += 2 * kWays) {
    const V gap = gap_to_box(newest_[k], load(sides), load(sides + kWays)) * scale_;
    bounds = mul_add(gap, gap, bounds);
  }
  for (unsigned lanes = lane_mask(bounds <= farthest); lanes; lanes &= lanes - 1) {
    const int lane = std::countr_zero(lanes);
    const Choice own = level == 0 ? update_bucket(group * kWays + lane) : update(level - 1, group * kWays + lane);
    const Rows is_own = lane_numbers<Rows>() == lane;
    farthest = is_own ? splat(own.square) : farthest, rows = is_own ? splat(own.row) : rows;
  }
  store(known, farthest), store(known_rows, rows);
  return best_of(farthest, rows);
}

template <class T>
PK_INLINE auto Spread<T>::update_bucket(int64_t bucket) -> Choice {
  constexpr int kVectors = kLeaf / kWays;
  V farthest = splat(T(-1));
  Rows rows{};
  for (int64_t at = bucket * kBucket, end = std::min(at + kBucket, padded_); at < end; at += kLeaf) {
    V squares[kVectors] = {};
    for (int64_t k = 0; k < d_; ++k) {
      PK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const V gap = (load(tree_.feature(k) + at + v * kWays) - newest_[k]) * scale_;
        squares[v] = mul_add(gap, gap, squares[v]);
      }
    }
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* known = nearest_.data() + at + v * kWays;
      const V nearest = lesser(squares[v], load(known));
      const Rows own = load(rows_.data() + at + v * kWays);
      rows = ((nearest > farthest) | ((nearest == farthest) & (own < rows))) ? own : rows;
      store(known, nearest), farthest = greater(nearest, farthest);
    }
  }
  met_ += kBucket;
  return best_of(farthest, rows);
}

// What is left are copies of those chosen, and then the rows that hold NaN.
template <class T>
void Spread<T>::add_rest(int64_t count, int64_t done, std::span<int64_t> chosen) const {
  enum Kind : uint8_t { kCopy, kMissing, kTaken };
  std::vector<Kind> kinds(count, kCopy);
  for (int64_t place = tree_.count(); place < count; ++place) kinds[tree_.numbers()[place]] = kMissing;
  for (const int64_t row : chosen.first(done)) kinds[row] = kTaken;
  for (const Kind kind : {kCopy, kMissing}) {
    for (int64_t row = 0; row < count && done < std::ssize(chosen); ++row) {
      if (kinds[row] == kind) chosen[done++] = row;
    }
  }
}

template class Spread<float>;
template class Spread<double>;

}  // namespace pairkit
