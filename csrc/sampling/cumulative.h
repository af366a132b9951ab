// Weighted draws with replacement, by inverting the cumulative sum. Only every block's sum is stored, so
// building it is one read of the weights; a draw searches the blocks and then reads one of them again.
#pragma once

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

  // Draws [first, first + count) of the stream. `first` is a multiple of kBatch.
  void draw(Stream stream, int64_t first, int64_t count, int64_t* out, Workers workers) const {
    workers.for_ranges(count, 32 * kBatch, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += kBatch) {
        draw_batch(stream, (first + begin) / kBatch, int(std::min<int64_t>(kBatch, end - begin)),
                   out + begin);
      }
    });
  }

 private:
  using V = Vec<double>;
  static constexpr int kGroup = 16;

  PK_INLINE V sum_group(const T* from, V scale, V& lowest) const {
    V sum{}, low{};
    PK_UNROLL
    for (int i = 0; i < kGroup; i += kLanes<double>) {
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
        double sum = sum_lanes(sums);
        for (; from < stop; ++from) {
          sum += *from * scale;
          lowest = lesser(splat<double>(*from), lowest);
        }
        before_[block + 1] = sum;
      }
      if (lane_mask(lowest < 0)) negative = true;
    });
    double running = before_[0] = 0;
    for (int64_t block = 1; block <= blocks_; ++block) before_[block] = running += before_[block];
    return !negative;
  }

  // The searches of a batch advance together, so that their cache misses overlap.
  void draw_batch(Stream stream, int64_t batch, int count, int64_t* out) const {
    uint64_t words[kBatch];
    double targets[kBatch];
    int64_t blocks[kBatch];
    stream.fill(batch, words);
    // The product never rounds up to the total, so the block found has a positive sum.
    for (int i = 0; i < kBatch; i += kLanes<double>)
      store(targets + i, unit_interval(load(words + i)) * total());
    for (int i = 0; i < count; ++i) blocks[i] = 0;
    for (int64_t span = blocks_; span > 1; span -= span / 2) {
      const int64_t half = span / 2;
      for (int i = 0; i < count; ++i) blocks[i] += half & -int64_t{before_[blocks[i] + half] <= targets[i]};
    }
    for (int i = 0; i < count; ++i) {
      const int64_t begin = blocks[i] * block_;
      __builtin_prefetch(weights_ + begin);
      __builtin_prefetch(weights_ + std::min(begin + kGroup, size_) - 1);
    }
    for (int i = 0; i < count; ++i) out[i] = find_in_block(blocks[i], targets[i] - before_[blocks[i]]);
  }

  // The first item at which the block's running sum exceeds the target. Its weight cannot be zero.
  PK_INLINE int64_t find_in_block(int64_t block, double target) const {
    int64_t begin = block * block_;
    const int64_t end = std::min(begin + block_, size_);
    for (V unused{}; end - begin > kGroup; begin += kGroup) {
      const double sum = sum_lanes(sum_group(weights_ + begin, splat(scale_), unused));
      if (sum > target) break;
      target -= sum;
    }
    const int64_t stop = std::min(begin + kGroup, end);
    int64_t item = begin;
    double running = 0;
    PK_UNROLL
    for (int64_t i = begin; i < stop; ++i) item += (running += weights_[i] * scale_) <= target;
    if (item < stop) return item;
    // The block was summed in another order, which can leave the target a rounding error past its end.
    do --item;
    while (item > 0 && !(weights_[item] > 0));
    return item;
  }

  const T* weights_ = nullptr;
  int64_t size_ = 0, block_ = 0, blocks_ = 0;
  double scale_ = 1;
  Buffer<double> buffer_;
  double* before_ = nullptr;  // the sum of all earlier blocks
};

}  // namespace pairkit::sampling
