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
  const uint32_t* numbers = tree_.numbers();
  places_.assign(1, std::find(numbers, numbers + count, chosen[0]) - numbers);
  met_ = 0;
  int scale = 1;
  T farthest = restart(kScales<T>[scale]);
  if (farthest == kInfinity<T>) farthest = restart(kScales<T>[--scale]);
  for (int64_t polled = 0; places_.size() < chosen.size();) {
    while (farthest < kLeastFarthest<T> && scale < 2) farthest = restart(kScales<T>[++scale]);
    if (farthest <= 0) break;
    Choice best{count, 0};
    find(top_, 0, farthest, best);
    chosen[places_.size()] = best.row;
    farthest = take(places_.emplace_back(best.place));
    if (met_ > polled + (1 << 18)) polled = met_, crew.team.advance(0);
  }
  if (places_.size() < chosen.size()) add_rest(count, std::ssize(places_), chosen);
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
    level.farthest.reserve(room);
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

// Measures from those chosen again. Like take(), it returns the square of the farthest distance.
template <class T>
T Spread<T>::restart(T scale) {
  scale_ = scale;
  std::fill_n(std::fill_n(nearest_.reserve(padded_), tree_.count(), kInfinity<T>), padded_ - tree_.count(), T(-1));
  for (int level = 0; level <= top_; ++level) {
    const int64_t count = levels_[level].count, room = round_up(std::max<int64_t>(count, 1), kWays);
    std::fill_n(std::fill_n(levels_[level].farthest.data(), count, kInfinity<T>), room - count, T(-1));
  }
  T farthest = 0;
  for (const int64_t place : places_) farthest = take(place);
  return farthest;
}

// A point that holds NaN is NaN throughout, and comes near nothing.
template <class T>
T Spread<T>::take(int64_t place) {
  if (place < padded_) nearest_.data()[place] = -1;
  for (int64_t k = 0; k < d_; ++k) newest_[k] = splat(tree_.feature(k)[place]);
  return update(top_, 0);
}

// A box's bound has the formula of a point's distance, so rounding keeps it at or below that.
template <class T>
T Spread<T>::update(int level, int64_t group) {
  const T* sides = levels_[level].boxes.data() + group * 2 * d_ * kWays;
  T* known = levels_[level].farthest.data() + group * kWays;
  V bounds{}, farthest = load(known);
  for (int64_t k = 0; k < d_; ++k, sides += 2 * kWays) {
    const V gap = gap_to_box(newest_[k], load(sides), load(sides + kWays)) * scale_;
    bounds = mul_add(gap, gap, bounds);
  }
  for (unsigned lanes = lane_mask(bounds <= farthest); lanes; lanes &= lanes - 1) {
    const int lane = std::countr_zero(lanes);
    const T own = level == 0 ? update_bucket(group * kWays + lane) : update(level - 1, group * kWays + lane);
    farthest = lane_numbers<Bits<V>>() == lane ? splat(own) : farthest;
  }
  store(known, farthest);
  return greatest_lane(farthest);
}

template <class T>
PK_INLINE T Spread<T>::update_bucket(int64_t bucket) {
  constexpr int kVectors = kLeaf / kWays;
  V farthest = splat(T(-1));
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
      store(known, nearest), farthest = greater(nearest, farthest);
    }
  }
  met_ += kBucket;
  return greatest_lane(farthest);
}

// The lowest row among those that are so far away. At level -1 the group is a vector of points.
template <class T>
void Spread<T>::find(int level, int64_t group, T farthest, Choice& best) const {
  const T* known = (level < 0 ? nearest_ : levels_[level].farthest).data() + group * kWays;
  for (unsigned lanes = lane_mask(load(known) == farthest); lanes; lanes &= lanes - 1) {
    const int64_t i = group * kWays + std::countr_zero(lanes);
    if (level < 0 && tree_.numbers()[i] < best.row) best = {tree_.numbers()[i], i};
    if (level > 0) find(level - 1, i, farthest, best);
    for (int64_t at = i * kBucket; level == 0 && at < std::min((i + 1) * kBucket, padded_); at += kWays)
      find(-1, at / kWays, farthest, best);
  }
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
