#include "sampling/sprint.h"

#include <span>

#include "base/elementary.h"
#include "sampling/forecast.h"

namespace pairkit::sampling {
namespace {

// Items in a block, and blocks in a leg. Each leg starts its own jumps, so that threads can share the legs.
constexpr int kBlockItems = kBatch;
constexpr int64_t kLegBlocks = 1 << 10;

// The weights still in play, a block at a time.
template <class T>
class Field {
 public:
  Field(const T* weights, int64_t size, const SeenBits& seen) : weights_(weights), size_(size), seen_(seen) {}

  int64_t blocks() const { return ceil_div(size_, kBlockItems); }

  // Items that were drawn, or are past the end, weigh 0. A block that has any is copied to `spare`.
  PK_INLINE const T* read(int64_t block, T* spare) const {
    const int64_t first = block * kBlockItems;
    auto drawn = uint32_t(*seen_.place(first) >> first % 64);
    if (size_ - first < kBlockItems) {
      std::fill(std::copy(weights_ + first, weights_ + size_, spare), spare + kBlockItems, T{0});
    } else if (drawn) {
      std::memcpy(spare, weights_ + first, kBlockItems * sizeof(T));
    } else {
      return weights_ + first;
    }
    for (; drawn; drawn &= drawn - 1) spare[std::countr_zero(drawn)] = 0;
    return spare;
  }

  // May be infinite. Every instruction set adds in the same order, and so arrives at the same time limit.
  PK_INLINE double sum(int64_t block) const {
    T spare[kBlockItems];
    return sum_lanes(sum_strided<kLanes<double>>(read(block, spare)));
  }

 private:
  template <int Stride>
  static PK_INLINE Vec<double> sum_strided(const T* from) {
    if constexpr (Stride == kBlockItems) {
      return load_as_double(from);
    } else {
      return sum_strided<2 * Stride>(from) + sum_strided<2 * Stride>(from + Stride);
    }
  }

  const T* weights_;
  int64_t size_;
  const SeenBits& seen_;
};

// Counts a block's items in the place of its sum.
template <class T>
void split_block(const Field<T>& field, int64_t block, double sum, Forecast& forecast) {
  forecast.add(sum, -1);
  T spare[kBlockItems];
  const T* weights = field.read(block, spare);
  Vec<T> largest{};
  for (int i = 0; i < kBlockItems; i += kLanes<T>) largest = greater(load(weights + i), largest);
  const double most = fold_lanes(largest, [](Vec<T> a, Vec<T> b) { return greater(a, b); });
  // Copies of the largest weight, with no larger a sum, give no more arrivals, and nearly as many if it is typical.
  if (const double copies = sum / most; copies >= kBlockItems * 3 / 4 && copies <= kBlockItems) {
    forecast.add(most, int(copies));
  } else {
    for (int i = 0; i < kBlockItems; ++i) forecast.add(weights[i]);
  }
}

// A time by which `count` items have arrived, in at least 999 races out of 1,000.
template <class T>
TimeLimit choose_limit(const Field<T>& field, const double* sums, int64_t count, Workers workers) {
  const double wanted = 1.01 * count + 3 * std::sqrt(count) + 3;
  Forecast forecast;
  workers.alone().for_ranges(field.blocks(), kLegBlocks, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) forecast.add(sums[block]);
  });
  // Counted as one item, a block gives one arrival at most. Those that are likely to give more must be split.
  std::vector<int64_t> heavy;
  const TimeLimit rough = forecast.time_for(wanted);
  const auto is_heavy = [rough](double sum) { return rough.times(sum) >= 1; };
  for (const double *at = sums, *end = sums + field.blocks(); (at = std::find_if(at, end, is_heavy)) < end; ++at) {
    heavy.push_back(at - sums);
  }
  if (heavy.empty()) return rough;
  // The heaviest go first: they often bring the limit so far down that the others need no splitting.
  TimeLimit limit = forecast.time_for(wanted / (kBlockItems / 2));
  for (int pass = 0; pass < 2; ++pass, limit = forecast.time_for(wanted)) {
    int64_t left = 0;
    workers.alone().for_ranges(std::ssize(heavy), kLegBlocks, [&](int64_t begin, int64_t end) {
      for (const int64_t block : std::span(heavy).subspan(begin, end - begin)) {
        if (limit.times(sums[block]) >= 1) {
          split_block(field, block, sums[block], forecast);
        } else {
          heavy[left++] = block;
        }
      }
    });
    heavy.resize(left);
  }
  return limit;
}

// Exponential numbers, from a given batch of the stream on.
class Jumps {
 public:
  Jumps(Stream stream, int64_t batch) : stream_(stream), batch_(batch) {}

  PK_INLINE double next() {
    if (used_ == kBatch) refill();
    return lengths_[used_++];
  }

 private:
  void refill() {
    uint64_t words[kBatch];
    stream_.fill(batch_++, words);
    for (int i = 0; i < kBatch; i += kLanes<double>) store(lengths_ + i, -logarithm(unit_interval(load(words + i))));
    used_ = 0;
  }

  Stream stream_;
  int64_t batch_;
  double lengths_[kBatch];
  int used_ = kBatch;
};

// Appends the arrivals in blocks [begin, end), each with its E in the place of its time.
template <class T>
void run_leg(Stream stream, const Field<T>& field, const double* sums, int64_t begin, int64_t end, TimeLimit limit,
             std::vector<Arrival>& arrivals) {
  // A block uses up one batch at most, so no two legs use the same number.
  Jumps jumps(stream, begin);
  // Always positive, so it never lands on a weight of 0.
  double jump = jumps.next();
  for (int64_t block = begin; block < end; ++block) {
    if (const double length = limit.times(sums[block]); length < jump) {
      jump -= length;
      continue;
    }
    T spare[kBlockItems];
    const T* weights = field.read(block, spare);
    for (int i = 0; i < kBlockItems; ++i) {
      if (const double length = limit.times(weights[i]); length < jump) {
        jump -= length;
      } else {
        Arrival& arrival = arrivals.emplace_back();
        arrival.log_time = jump;
        arrival.item = block * kBlockItems + i;
        jump = jumps.next();
      }
    }
  }
}

// Turns each E into log(E / w).
template <class T>
void time_arrivals(Arrival* arrivals, int64_t count, const T* weights) {
  double times[kBatch]{}, divisors[kBatch]{};
  for (; count > 0; count -= kBatch, arrivals += kBatch) {
    const int some = int(std::min<int64_t>(count, kBatch));
    for (int i = 0; i < some; ++i) times[i] = arrivals[i].log_time, divisors[i] = weights[arrivals[i].item];
    for (int i = 0; i < some; i += kLanes<double>) {
      store(times + i, logarithm(load(times + i)) - logarithm(load(divisors + i)));
    }
    for (int i = 0; i < some; ++i) arrivals[i].log_time = times[i];
  }
}

}  // namespace

template <class T>
int64_t Sprint::run(Stream stream, const T* weights, int64_t size, const SeenBits& seen, int64_t count, int64_t* out,
                    Workers workers) {
  const Field<T> field(weights, size, seen);
  const int64_t blocks = field.blocks();
  double* sums = reserve_large(sums_, blocks);
  workers.for_ranges(blocks, 2 * kLegBlocks, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) sums[block] = field.sum(block);
  });
  const TimeLimit limit = choose_limit(field, sums, count, workers);

  const int shards = workers.shards(blocks, 2 * kLegBlocks);
  arrivals_.resize(shards);
  workers.run(shards, [&](int shard) {
    // Moved out, as neighboring vectors share a cache line.
    std::vector<Arrival> found = std::move(arrivals_[shard]);
    found.clear();
    found.reserve((count + count / 2 + 64) / (shard ? shards : 1));
    for (int64_t begin = shard * kLegBlocks; begin < blocks; begin += shards * kLegBlocks) {
      const int64_t before = std::ssize(found);
      run_leg(stream, field, sums, begin, std::min(begin + kLegBlocks, blocks), limit, found);
      time_arrivals(found.data() + before, std::ssize(found) - before, weights);
      workers.allow_interrupt();
    }
    arrivals_[shard] = std::move(found);
  });

  std::vector<Arrival>& all = arrivals_[0];
  for (int shard = 1; shard < shards; ++shard) all.insert(all.end(), arrivals_[shard].begin(), arrivals_[shard].end());
  const int64_t arrived = std::ssize(all), written = std::min(count, arrived);
  write_earliest(all.data(), reserve_large(spare_, arrived), arrived, written, out, workers);
  return written;
}

template int64_t Sprint::run(Stream, const float*, int64_t, const SeenBits&, int64_t, int64_t*, Workers);
template int64_t Sprint::run(Stream, const double*, int64_t, const SeenBits&, int64_t, int64_t*, Workers);

}  // namespace pairkit::sampling
