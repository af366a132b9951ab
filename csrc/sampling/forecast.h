// Finds how long a race must run for a given number of arrivals, from a histogram of the weights' exponents.
#pragma once

#include <bit>
#include <functional>
#include <numeric>

#include "base/simd.h"

namespace pairkit::sampling {

// Kept as its square root: the times of float64 weights do not all fit a float64.
class TimeLimit {
 public:
  explicit TimeLimit(double log2) : root_(std::exp2(log2 / 2)) {}
  double times(double weight) const { return weight * root_ * root_; }

 private:
  double root_;
};

class Forecast {
 public:
  // Negative `copies` take a weight out again. An infinite one counts as 2^1024.
  PK_INLINE void add(double weight, int copies = 1) {
    // Without its sign, which -0 has.
    uint64_t bits = std::bit_cast<uint64_t>(weight) << 1, bin = (bits >> 53) + kSubnormalBins;
    if (bits - 1 < (uint64_t{1} << 53) - 1) [[unlikely]] {
      const int shift = std::countl_zero(bits) - 10;
      bin -= shift - 1;
      bits <<= shift;
    }
    bin &= -uint64_t{bits != 0};
    counts_[bin] += copies;
    steps_[bin] += copies * int64_t((bits >> 45) % kSteps);
  }

  // A time by which about `wanted` arrivals are expected, or by which all have arrived if there are fewer.
  TimeLimit time_for(double wanted) const {
    // Weights well above the wanted-th largest have arrived by then, and those well below add nothing.
    int pivot = kBins - 1;
    int64_t heavier = 0;
    for (int end = kBins; end > 0 && heavier < wanted; end -= kRun) {
      // Most bins are empty, and are passed a run at a time.
      if (!std::reduce(counts_ + end - kRun, counts_ + end, int64_t{0}, std::bit_or{})) continue;
      for (int bin = end - 1; bin >= std::max(1, end - kRun) && heavier < wanted; --bin) {
        heavier += counts_[bin];
        pivot = counts_[bin] ? bin : pivot;
      }
    }
    const int first = std::max(1, pivot - kReach), end = std::min(kBins, pivot + kReach);
    for (int bin = pivot; bin < end; ++bin) heavier -= counts_[bin];

    double counts[2 * kReach], means[2 * kReach], unit = std::ldexp(1. / kSteps, first - pivot);
    int used = 0;
    for (int bin = first; bin < end; ++bin, unit *= 2) {
      if (!counts_[bin]) continue;
      counts[used] = double(counts_[bin]);
      means[used++] = unit * (kSteps + double(steps_[bin]) / counts_[bin]);
    }
    // Bisects the time's logarithm, in units in which the pivot's weights are between 1 and 2.
    double log2 = 8;
    for (double step = 32; step >= 1. / 16; step /= 2) {
      const double time = std::exp2(log2 - step);
      double expected = double(heavier);
      for (int i = 0; i < used; ++i) {
        // A little below 1 - e^-x.
        const double x = means[i] * time, growth = x + x * x / 2;
        expected += counts[i] * growth / (1 + growth);
      }
      if (expected >= wanted) log2 -= step;
    }
    return TimeLimit(log2 - (pivot - kBinOfOne));
  }

 private:
  // Bin 0 takes the zeros. Each other one holds a power of two, which is split into kSteps.
  static constexpr int kSubnormalBins = 64, kBins = 2048 + kSubnormalBins, kBinOfOne = 1023 + kSubnormalBins;
  static constexpr int kSteps = 256, kReach = 40, kRun = 32;
  int64_t counts_[kBins]{}, steps_[kBins]{};
};

}  // namespace pairkit::sampling
