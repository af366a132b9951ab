#include "sampling/race.h"

#include "base/elementary.h"

namespace pairkit::sampling {
namespace {

constexpr int64_t kGrain = 1 << 14;

// Keeps a superset of the `count` earliest arrivals that it is shown, in at most `capacity` places.
class Leaders {
 public:
  Leaders(Arrival* arrivals, int64_t count, int64_t capacity, const SeenBits& seen)
      : seen_(seen), arrivals_(arrivals), count_(count), capacity_(capacity) {}

  // Shows it the items first ... first + kBatch - 1.
  template <class T>
  PK_INLINE void enter(const uint64_t* words, const T* weights, int64_t first) {
    double u[kBatch];
    uint32_t hopeful = 0;
    PK_UNROLL
    for (int i = 0; i < kBatch; i += kLanes<double>) {
      store(u + i, unit_interval(load(words + i)));
      // E = -log(1 - u) is above u, so most items, and every zero weight, are out before any logarithm.
      hopeful |= lane_mask(load(u + i) < load_as_double(weights + i) * time_limit_) << i;
    }
    if (!hopeful) return;
    int waiting = waiting_;
    for (hopeful &= ~uint32_t(*seen_.place(first) >> first % 64); hopeful; hopeful &= hopeful - 1, ++waiting) {
      const int i = std::countr_zero(hopeful);
      times_[waiting] = 1 - u[i];
      weights_[waiting] = weights[i];
      items_[waiting] = first + i;
    }
    waiting_ = waiting;
    if (waiting >= kBatch) time_waiting();
  }

  // How many places are in use.
  int64_t finish() {
    time_waiting();
    return size_;
  }

 private:
  // Logarithms have a long latency, so they are taken many at a time.
  void time_waiting() {
    const int waiting = std::exchange(waiting_, 0);
    for (int i = 0; i < waiting; i += kLanes<double>) store(times_ + i, -logarithm(load(times_ + i)));
    for (int i = 0; i < waiting; i += kLanes<double>) {
      store(times_ + i, logarithm(load(times_ + i)) - logarithm(load(weights_ + i)));
    }
    for (int i = 0; i < waiting; ++i) {
      if (size_ == capacity_) drop_laggards();
      arrivals_[size_] = {times_[i], items_[i]};
      size_ += times_[i] <= log_limit_;
    }
  }

  void drop_laggards() {
    // A sample's median nearly always keeps enough, and splitting at it needs no unpredictable branch.
    constexpr int kSample = 31;
    double sample[kSample];
    for (int i = 0; i < kSample; ++i) sample[i] = arrivals_[i * size_ / kSample].log_time;
    std::nth_element(sample, sample + kSample / 2, sample + kSample);
    double limit = sample[kSample / 2];
    int64_t kept = 0;
    for (int64_t i = 0; i < size_; ++i) kept += arrivals_[i].log_time <= limit;
    if (kept >= count_ && kept <= size_ * 3 / 4) {
      for (int64_t i = 0, place = 0; i < size_; ++i) {
        const Arrival arrival = arrivals_[place] = arrivals_[i];
        place += arrival.log_time <= limit;
      }
    } else {
      kept = count_;
      std::nth_element(arrivals_, arrivals_ + kept - 1, arrivals_ + size_);
      limit = arrivals_[kept - 1].log_time;
    }
    size_ = kept;
    log_limit_ = limit;
    // Rounded up generously: this limit only saves work, and must never decide.
    time_limit_ = std::max(std::exp(log_limit_ + 1e-9), std::numeric_limits<double>::min());
  }

  const SeenBits& seen_;
  double times_[2 * kBatch]{}, weights_[2 * kBatch]{};
  int64_t items_[2 * kBatch];
  int waiting_ = 0;
  Arrival* arrivals_;
  int64_t count_, capacity_, size_ = 0;
  double log_limit_ = kInfinity<double>, time_limit_ = kInfinity<double>;
};

}  // namespace

template <class T>
bool Race::run(Stream stream, const T* weights, int64_t size, const SeenBits& seen, int64_t count, int64_t* out,
               Workers workers) {
  const int shards = workers.shards(size, kGrain / 4);
  const int64_t share = round_up(ceil_div(size, shards), kBatch), capacity = std::min(share, 3 * count + 64);
  Arrival* arrivals = reserve_large(arrivals_, shards * capacity);
  kept_.resize(shards);
  workers.run(shards, [&](int shard) {
    Leaders leaders(arrivals + shard * capacity, count, capacity, seen);
    const int64_t end = std::min(size, (shard + 1) * share);
    for (int64_t first = shard * share; first < end; first += kBatch) {
      uint64_t words[kBatch];
      T padded[kBatch];
      const T* batch = weights + first;
      if (end - first < kBatch) {
        std::fill(std::copy(batch, weights + end, padded), padded + kBatch, T{0});
        batch = padded;
      }
      stream.fill(first / kBatch, words);
      leaders.enter(words, batch, first);
      if ((first + kBatch) % kGrain == 0) workers.allow_interrupt();
    }
    kept_[shard] = leaders.finish();
  });

  int64_t kept = kept_[0];
  for (int shard = 1; shard < shards; kept += kept_[shard++]) {
    if (kept != shard * capacity) std::copy_n(arrivals + shard * capacity, kept_[shard], arrivals + kept);
  }
  if (kept < count) return false;
  write_earliest(arrivals, reserve_large(spare_, kept), kept, count, out, workers);
  return true;
}

template bool Race::run(Stream, const float*, int64_t, const SeenBits&, int64_t, int64_t*, Workers);
template bool Race::run(Stream, const double*, int64_t, const SeenBits&, int64_t, int64_t*, Workers);

}  // namespace pairkit::sampling
