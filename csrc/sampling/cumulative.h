// Weighted draws with replacement, by inverting the cumulative sum. Only every block's sum is stored, so
// building it is one read of the weights; a draw searches the blocks and then reads one of them again.
#pragma once

#include <bit>

#include "sampling/philox.h"
#include "sampling/workers.h"

namespace pairkit::sampling {

template <class T>
class Cumulative {
 public:
  // False unless the weights are finite, non-negative and not all zero. `draws` only tunes the block size.
  bool build(const T* weights, int64_t size, int64_t draws, Workers workers) {
    weights_ = weights;
    size_ = size;
    std::fill_n(tail_, kGroup, T{0});
    std::copy(weights + size / kGroup * kGroup, weights + size, tail_);
    // A block costs about as much to store as eight weights cost to read again.
    block_ = kGroup;
    while (block_ < 4096 && block_ * block_ < 4 * (size / draws)) block_ *= 2;
    blocks_ = ceil_div(size, block_);
    before_ = reserve_large(buffer_, blocks_ + 1);
    if (!accumulate(1, workers)) return false;
    // Float64 weights can overflow their sum, or have one so small that shares of it lose their digits.
    if (total() == kInfinity<double>) accumulate(0x1p-64, workers);
    if (total() < 0x1p-900) accumulate(0x1p900, workers);
    return total() > 0 && total() < kInfinity<double>;
  }

  // The sum of the weights, each multiplied by scale().
  double total() const { return before_[blocks_]; }
  double scale() const { return scale_; }
  int64_t block() const { return block_; }

  // Draws [first, first + count) of the stream. `first` is a multiple of kBatch.
  void draw(Stream stream, int64_t first, int64_t count, int64_t* out, Workers workers) const {
    workers.for_ranges(count, 16 * kBatch, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += kBatch) {
        draw_batch(stream, (first + begin) / kBatch, int(std::min<int64_t>(kBatch, end - begin)), out + begin);
      }
    });
  }

 private:
  using V = Vec<double>;
  static constexpr int kGroup = 16, kSearches = 8, kWidth = kLanes<double>;

  PK_INLINE V sum_group(const T* from, V scale, V& lowest) const {
    V sum{}, low{};
    PK_UNROLL
    for (int i = 0; i < kGroup; i += kWidth) {
      const V weight = load_as_double(from + i);
      sum = i ? mul_add(weight, scale, sum) : weight * scale;
      low = i ? lesser(weight, low) : weight;
    }
    lowest = lesser(low, lowest);
    return sum;
  }

  // False if a weight is negative. NaN and infinity show in the total.
  bool accumulate(double scale, Workers workers) {
    scale_ = scale;
    std::atomic<bool> negative{false};
    workers.for_ranges(blocks_, (1 << 16) / block_, [&](int64_t begin, int64_t end) {
      const V scales = splat(scale);
      V lowest{};
      for (int64_t block = begin; block < end; ++block) {
        const T *from = weights_ + block * block_, *stop = weights_ + std::min(size_, (block + 1) * block_);
        V sums{};
        for (; stop - from >= kGroup; from += kGroup) sums += sum_group(from, scales, lowest);
        if (from < stop) sums += sum_group(tail_, scales, lowest);
        before_[block + 1] = sum_lanes(sums);
      }
      if (lane_mask(lowest < 0)) negative = true;
    });
    double running = before_[0] = 0;
    for (int64_t block = 1; block <= blocks_; ++block) before_[block] = running += before_[block];
    return !negative;
  }

  // Each stage covers the whole batch before the next starts, so that its cache misses overlap.
  void draw_batch(Stream stream, int64_t batch, int count, int64_t* out) const {
    uint64_t words[kBatch];
    double targets[kBatch];
    int64_t groups[kBatch];
    stream.fill(batch, words);
    // The product never rounds up to the total, so the block found has a positive sum.
    for (int i = 0; i < kBatch; i += kWidth) store(targets + i, unit_interval(load(words + i)) * total());
    const int padded = int(round_up(count, kSearches));
    for (int i = 0; i < padded; i += kSearches) find_blocks(targets + i, groups + i);
    if (block_ > kGroup) {
      for (int i = 0; i < count; ++i) find_group(targets[i], groups[i]);
    }
    for (int i = 0; i < count; i += kWidth) find_items(targets + i, groups + i, std::min(kWidth, count - i), out + i);
  }

  // Binary searches, side by side. Gives the blocks' first items, and makes the targets relative to them.
  PK_INLINE void find_blocks(double* targets, int64_t* firsts) const {
    const double* at[kSearches];
    std::fill_n(at, kSearches, before_);
    for (int64_t span = blocks_; span > 1; span -= span / 2) {
      const int64_t half = span / 2;
      PK_UNROLL
      for (int i = 0; i < kSearches; ++i) {
        // Non-negative doubles are ordered as their bits are, whose difference gives a mask without a branch.
        at[i] += half & ~((std::bit_cast<int64_t>(targets[i]) - std::bit_cast<int64_t>(at[i][half])) >> 63);
      }
    }
    PK_UNROLL
    for (int i = 0; i < kSearches; ++i) {
      targets[i] -= *at[i];
      firsts[i] = (at[i] - before_) * block_;
      __builtin_prefetch(weights_ + firsts[i]);
      __builtin_prefetch(weights_ + std::min(firsts[i] + kGroup, size_) - 1);
    }
  }

  PK_INLINE void find_group(double& target, int64_t& first) const {
    const int64_t end = std::min(first + block_, size_);
    for (V unused{}; end - first > kGroup; first += kGroup) {
      const double sum = sum_lanes(sum_group(weights_ + first, splat(scale_), unused));
      if (sum > target) break;
      target -= sum;
    }
  }

  // For each lane, the first item at which its group's running sum exceeds the target. Such an item's weight
  // cannot be zero.
  PK_INLINE void find_items(const double* targets, const int64_t* firsts, int count, int64_t* out) const {
    const T* groups[kWidth];
    PK_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      groups[lane] = firsts[lane] + kGroup <= size_ ? weights_ + firsts[lane] : tail_;
    }
    const V target = load(targets), scale = splat(scale_);
    V running{};
    Bits<V> passed{};
    PK_UNROLL
    for (int i = 0; i < kGroup; i += kWidth) {
      V weights[kWidth];
      PK_UNROLL
      for (int lane = 0; lane < kWidth; ++lane) weights[lane] = load_as_double(groups[lane] + i);
      transpose(weights);
      PK_UNROLL
      for (const V& weight : weights) passed -= (running += weight * scale) <= target;
    }
    for (int lane = 0; lane < count; ++lane) {
      out[lane] = passed[lane] < kGroup ? firsts[lane] + passed[lane] : last_positive(firsts[lane] + kGroup);
    }
  }

  // A block was summed in another order, which can leave a target a rounding error past its end.
  int64_t last_positive(int64_t end) const {
    int64_t item = std::min(end, size_) - 1;
    while (item > 0 && !(weights_[item] > 0)) --item;
    return item;
  }

  T tail_[kGroup];  // the last, incomplete group, padded with zeros
  const T* weights_ = nullptr;
  int64_t size_ = 0, block_ = 0, blocks_ = 0;
  double scale_ = 1;
  Buffer<double> buffer_;
  double* before_ = nullptr;  // the sum of all earlier blocks
};

}  // namespace pairkit::sampling
