#include "sampling/arrivals.h"

#include "base/simd.h"

namespace pairkit::sampling {
namespace {

constexpr int64_t kSortGrain = 1 << 14;

// Sorts from[begin, end) into the same places of `to`, which may be `from`. Fast if they are nearly sorted.
void insertion_sort(const Arrival* from, Arrival* to, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    const Arrival arrival = from[i];
    int64_t place = i;
    for (; place > begin && arrival < to[place - 1]; --place) to[place] = to[place - 1];
    to[place] = arrival;
  }
}

// Puts the earliest `count` arrivals first, in order. A bucket sort: random times spread evenly once their
// range is narrow, and buckets past `count` are never looked at.
void sort_earliest(Arrival* arrivals, Arrival* spare, int64_t size, int64_t count, Workers workers) {
  constexpr int64_t kFew = 16, kMostBuckets = 2048;
  if (size <= kFew) return insertion_sort(arrivals, arrivals, 0, size);
  double low = kInfinity<double>, high = -low;
  for (int64_t i = 0; i < size; ++i) {
    low = std::min(low, arrivals[i].log_time);
    high = std::max(high, arrivals[i].log_time);
  }
  // Either about one arrival for each bucket, or buckets that are each worth a call.
  const int64_t buckets = size <= kMostBuckets ? size : std::min(kMostBuckets, size / 128);
  const double scale = (buckets - 0.5) / (high - low);
  if (!(scale > 0 && scale < kInfinity<double>)) return std::sort(arrivals, arrivals + size);
  const auto bucket_of = [=](const Arrival& arrival) { return int64_t((arrival.log_time - low) * scale); };

  // After the scatter, bucket b is [edges[b], edges[b + 1]).
  int64_t edges[kMostBuckets + 2];
  std::fill_n(edges, buckets + 2, 0);
  for (int64_t i = 0; i < size; ++i) ++edges[bucket_of(arrivals[i]) + 2];
  for (int64_t b = 2; b <= buckets; ++b) edges[b] += edges[b - 1];
  workers.alone().for_ranges(size, kSortGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) spare[edges[bucket_of(arrivals[i]) + 1]++] = arrivals[i];
  });

  const int64_t needed = std::lower_bound(edges, edges + buckets, count) - edges;
  workers.for_ranges(needed, ceil_div(buckets * (kSortGrain / 4), size), [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      const int64_t first = edges[b], length = edges[b + 1] - first;
      if (length > kFew) sort_earliest(spare + first, arrivals + first, length, count - first, workers.alone());
    }
    // A bucket that was cut short has an unsorted tail, which must not be inserted.
    const int64_t last = edges[end] - edges[end - 1] > kFew ? std::min(count, edges[end]) : edges[end];
    insertion_sort(spare, arrivals, edges[begin], last);
  });
}

}  // namespace

void write_earliest(Arrival* arrivals, Arrival* spare, int64_t size, int64_t count, int64_t* out, Workers workers) {
  sort_earliest(arrivals, spare, size, count, workers);
  workers.for_ranges(count, kSortGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i] = arrivals[i].item;
  });
}

}  // namespace pairkit::sampling
