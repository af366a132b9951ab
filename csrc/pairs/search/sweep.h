// Farthest point sampling of wide points: each is measured against each choice, by shards that meet after each.
#pragma once

#include <optional>
#include <span>

#include "pairs/operation.h"
#include "pairs/paired.h"

namespace pairkit {

template <class T>
class Sweep {
 public:
  Sweep(const Operation<T>& call, int64_t entry, const Region& set, int shards)
      : call_(call), entry_(entry), set_(set), nearest_(set.rows()), shares_(shards) {}

  void choose(std::span<int64_t> chosen) {
    const auto step = [&](int64_t round, int shard) {
      const int64_t newest = round == 0 ? chosen[0] : best_of(round - 1);
      if (shard == 0 && round > 0) chosen[round] = newest;
      if (round + 1 < std::ssize(chosen)) update(round, shard, newest);
    };
    call_.team.run_rounds(std::ssize(chosen), int(shares_.size()), std::cref(step));
  }

 private:
  // Rows that hold NaN wait below all distances, and those that are taken below them.
  static constexpr T kMissing = -1, kTaken = -2;

  struct Share {
    std::optional<Paired<T>> paired;
    int64_t best[2];  // of the even rounds, and of the odd
    T farthest[2];
  };

  int64_t best_of(int64_t round) const {
    const auto farthest = [&](const Share& share) { return share.farthest[round % 2]; };
    return std::ranges::max_element(shares_, {}, farthest)->best[round % 2];
  }

  void update(int64_t round, int shard, int64_t newest) {
    Share& share = shares_[shard];
    const int64_t begin = set_.rows() * shard / std::ssize(shares_),
                  end = set_.rows() * (shard + 1) / std::ssize(shares_);
    if (round == 0) start(share, begin, end);
    if (begin <= newest && newest < end) nearest_[newest] = kTaken;
    int64_t best = 0;
    T farthest = kTaken;
    for (int64_t first = begin, width = paired_width(call_); first < end; first += width) {
      const int count = int(std::min(width, end - first));
      const T* values = share.paired->evaluate(count, [&](int i) { return Pair{newest, first + i}; });
      for (int i = 0; i < count; ++i) {
        const T own = nearest_[first + i] = std::min(nearest_[first + i], values[i]);
        if (own > farthest) farthest = own, best = first + i;
      }
      if ((first - begin) / width % 4096 == 0) call_.team.advance(0);
    }
    share.best[round % 2] = best, share.farthest[round % 2] = farthest;
  }

  void start(Share& share, int64_t begin, int64_t end) {
    share.paired.emplace(call_, *call_.measure).load_entry(entry_, {set_.row_begin, set_.row_begin});
    const Matrix matrix = call_.batch.matrix(call_.x1, entry_);
    Points<T> point;
    for (int64_t row = begin; row < end; ++row) {
      point.load(matrix, set_.row_begin + row, 1, call_.d());
      Bits<Vec<T>> is_missing{};
      for (int64_t k = 0; k < call_.d(); k += kLanes<T>) {
        const Vec<T> features = load_features(point[0], k, call_.d());
        is_missing |= features != features;
      }
      nearest_[row] = lane_mask(is_missing) ? kMissing : kInfinity<T>;
    }
  }

  const Operation<T>& call_;
  const int64_t entry_;
  const Region set_;
  std::vector<T> nearest_;
  std::vector<Share> shares_;
};

}  // namespace pairkit
