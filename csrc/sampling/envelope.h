// Draws from logits by rejection, so that the one pass over them takes no exponential.
//
// A group is a column of a tile of `depth` lines, and its peak is its largest logit. A trial picks a group in
// proportion to e^peak, picks one of its items evenly, and accepts that with probability e^(logit - peak). So an item
// is accepted in proportion to e^logit, and a draw takes at most `depth` trials on average.
#pragma once

#include "base/elementary.h"
#include "sampling/cumulative.h"
#include "sampling/logits.h"
#include "sampling/seen.h"

namespace pairkit::sampling {

template <class T>
class Envelope {
 public:
  // A trial takes about as long as weighing this many groups.
  static constexpr int64_t kGroupsPerTrial = 16;

  // Balances the cost of the groups and that of the trials.
  static int64_t best_depth(int64_t size, int64_t draws) {
    int64_t depth = 1;
    while (depth < 256 && 4 * kGroupsPerTrial * depth * depth <= size / draws) depth *= 2;
    return depth;
  }

  // The depth is a power of two, up to 2^12.
  Envelope(int64_t size, int64_t depth) : size_(size), depth_(depth), tile_(depth * kTileColumns) {
    groups_ = size / tile_ * kTileColumns + std::min<int64_t>(size % tile_, kTileColumns);
    peaks_ = reserve_large(buffer_, 2 * round_up(groups_, kTileColumns));
    weights_ = peaks_ + round_up(groups_, kTileColumns);
  }

  int64_t depth() const { return depth_; }
  int64_t groups() const { return groups_; }
  // Of the groups, which at depth 1 are the items. The largest is 1.
  const double* weights() const { return weights_; }

  // Finds the peaks. False if a logit is NaN.
  bool read(const T* logits, Workers workers) {
    logits_ = logits;
    std::atomic<bool> valid{true};
    workers.for_ranges(size_ / tile_, kGrain / tile_, [&](int64_t begin, int64_t end) {
      bool ordered = true;
      for (int64_t i = begin; i < end; ++i)
        ordered &= find_peaks(logits + i * tile_, depth_, peaks_ + i * kTileColumns);
      if (!ordered) valid = false;
    });
    if (size_ % tile_ == 0) return valid;
    const int64_t first = size_ - size_ % tile_, lines = size_ % tile_ / kTileColumns;
    double* peaks = peaks_ + first / depth_;
    bool ordered = find_peaks(logits + first, lines, peaks);
    for (int64_t item = first + lines * kTileColumns; item < size_; ++item, ++peaks) {
      const double logit = value_of(logits[item]);
      ordered &= logit == logit;
      *peaks = std::max(*peaks, logit);
    }
    return ordered && valid;
  }

  // Turns the peaks into weights. False unless the highest is finite.
  bool weigh(Workers workers) {
    const int64_t padded = round_up(groups_, kWidth);
    double highest[kTileColumns];
    find_peaks(peaks_, ceil_div(groups_, kTileColumns), highest);
    const double top = *std::max_element(highest, highest + kTileColumns);
    if (!std::isfinite(top)) return false;
    workers.for_ranges(padded, kGrain / 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; i += kWidth) store(weights_ + i, exponential(load(peaks_ + i) - top));
    });
    return true;
  }

  // Between weigh() and that many draws.
  void prepare(int64_t draws, Workers workers) {
    sums_.build(weights_, groups_, draws * depth_, workers);
    spent_ = 0;
  }

  // Makes kBatch trials, and gives the number of items accepted.
  int try_batch(Streams streams, int64_t batch, int64_t* accepted, Workers workers) const {
    int64_t groups[kBatch], items[kBatch];
    uint64_t words[kBatch];
    double below_peak[kBatch];
    sums_.draw(streams.first, batch * kBatch, kBatch, groups, workers);
    streams.second.fill(batch, words);
    for (int i = 0; i < kBatch; ++i) {
      // The line takes low bits of the word, which unit_interval() drops.
      items[i] = first_item(groups[i]) + int64_t(words[i] & (depth_ - 1)) * kTileColumns;
      below_peak[i] = items[i] < size_ ? value_of(logits_[items[i]]) - peaks_[groups[i]] : -kInfinity<double>;
    }
    uint32_t passed = 0;
    for (int i = 0; i < kBatch; i += kWidth) {
      passed |= lane_mask(unit_interval(load(words + i)) < exponential(load(below_peak + i))) << i;
    }
    int count = 0;
    for (; passed; passed &= passed - 1) accepted[count++] = items[std::countr_zero(passed)];
    return count;
  }

  // Notes an item that cannot be drawn again. True once the peaks of half the weight are gone: until then a fresh item
  // takes at most twice the trials.
  bool spend(int64_t item) {
    const int64_t group = group_of(item);
    if (value_of(logits_[item]) == peaks_[group]) spent_ += weights_[group];
    return 2 * spent_ > sums_.total();
  }

  // Lowers the peak of the item's group to that of its unseen items. weigh() must follow.
  void lower(int64_t item, const SeenBits& seen) {
    const int64_t group = group_of(item), first = first_item(group);
    double peak = -kInfinity<double>;
    for (int64_t i = first; i < std::min(first + tile_, size_); i += kTileColumns) {
      if (!seen.contains(i)) peak = std::max(peak, value_of(logits_[i]));
    }
    peaks_[group] = peak;
  }

 private:
  static constexpr int kWidth = kLanes<double>;
  static constexpr int64_t kGrain = 1 << 17;

  int64_t first_item(int64_t group) const { return group / kTileColumns * tile_ + group % kTileColumns; }
  int64_t group_of(int64_t item) const { return item / tile_ * kTileColumns + item % kTileColumns; }

  const T* logits_ = nullptr;
  int64_t size_, depth_, tile_, groups_;
  Buffer<double> buffer_;
  double *peaks_, *weights_;  // both padded to whole tiles, with -inf and 0
  double spent_ = 0;
  Cumulative<double> sums_;
};

}  // namespace pairkit::sampling
