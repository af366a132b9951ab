// The race of race.h for logits: item i arrives at the log time log(E_i) - logit_i. That difference is kept exactly, as
// two numbers. Rounded to one, it would lose E_i beside a logit such as -1e30, and equal logits would arrive by index.
#pragma once

#include "sampling/logits.h"
#include "sampling/philox.h"
#include "sampling/seen.h"

namespace pairkit::sampling {

class LogitRace {
 public:
  // The first `count` arrivals that are not in `seen`. False if too few logits are finite. None may be NaN or +inf.
  template <class T>
  bool run(Stream stream, const T* logits, int64_t size, const SeenBits& seen, int64_t count, int64_t* out,
           Workers workers) {
    start(size, count);
    for (int64_t first = 0; first < size; first += kBatch) {
      double values[kBatch];
      const int length = int(std::min<int64_t>(kBatch, size - first));
#pragma omp simd
      for (int i = 0; i < length; ++i) values[i] = value_of(logits[first + i]);
      std::fill(values + length, values + kBatch, -kInfinity<double>);
      enter(stream, values, first, seen);
      if ((first + kBatch) % kGrain == 0) workers.allow_interrupt();
    }
    return finish(out, workers);
  }

 private:
  static constexpr int64_t kGrain = 1 << 16;

  struct Runner {
    double log_time, rounded_off;
    int64_t item;

    bool operator<(const Runner& other) const {
      if (log_time != other.log_time) return log_time < other.log_time;
      return rounded_off != other.rounded_off ? rounded_off < other.rounded_off : item < other.item;
    }
  };

  void start(int64_t size, int64_t count);
  // Shows it the items first ... first + kBatch - 1.
  void enter(Stream stream, const double* logits, int64_t first, const SeenBits& seen);
  void time_waiting();
  void drop_laggards();
  bool finish(int64_t* out, Workers workers);
  static void sort(Runner* runners, int64_t size, Workers workers);

  // Those that may arrive in time, until there are enough to take their logarithms together.
  double times_[2 * kBatch]{}, logits_[2 * kBatch];
  int64_t items_[2 * kBatch];
  int waiting_ = 0;
  Buffer<Runner> buffer_;
  Runner* leaders_ = nullptr;
  int64_t count_ = 0, capacity_ = 0, size_ = 0;
  double limit_ = 0;  // no later log time can be among the first `count_`
};

}  // namespace pairkit::sampling
