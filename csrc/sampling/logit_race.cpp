#include "sampling/logit_race.h"

#include "base/elementary.h"

namespace pairkit::sampling {

void LogitRace::start(int64_t size, int64_t count) {
  count_ = count, capacity_ = std::min(size, 2 * count + 64), size_ = 0;
  leaders_ = reserve_large(buffer_, capacity_);
  // Finite, which leaves out the logits of -inf.
  limit_ = std::numeric_limits<double>::max();
}

void LogitRace::enter(Stream stream, const double* logits, int64_t first, const SeenBits& seen) {
  // Below log(2^-53), the least that log(E) can be.
  constexpr double kEarliest = -37;
  uint32_t hopeful = 0;
  for (int i = 0; i < kBatch; i += kLanes<double>) hopeful |= lane_mask(kEarliest - load(logits + i) <= limit_);
  if (!std::exchange(hopeful, 0)) return;

  uint64_t words[kBatch];
  double u[kBatch];
  stream.fill(first / kBatch, words);
  for (int i = 0; i < kBatch; i += kLanes<double>) {
    store(u + i, unit_interval(load(words + i)));
    // E = -log(1 - u) is above u, so u's exponent puts most items out before any logarithm.
    const auto exponent = Vec<double>(Words(load(u + i)) >> 52 | Words(splat(0x1p52))) - (0x1p52 + 1023);
    hopeful |= lane_mask(exponent * 0.69315 - load(logits + i) <= limit_) << i;
  }
  for (hopeful &= ~uint32_t(*seen.place(first) >> first % 64); hopeful; hopeful &= hopeful - 1, ++waiting_) {
    const int i = std::countr_zero(hopeful);
    times_[waiting_] = 1 - u[i], logits_[waiting_] = logits[i], items_[waiting_] = first + i;
  }
  if (waiting_ >= kBatch) time_waiting();
}

void LogitRace::time_waiting() {
  const int waiting = std::exchange(waiting_, 0);
  for (int i = 0; i < waiting; i += kLanes<double>) store(times_ + i, -logarithm(load(times_ + i)));
  for (int i = 0; i < waiting; i += kLanes<double>) store(times_ + i, logarithm(load(times_ + i)));
  for (int i = 0; i < waiting; ++i) {
    // Knuth's two-sum.
    const double log_time = times_[i] - logits_[i], noise = log_time + logits_[i];
    if (log_time > limit_) continue;
    if (size_ == capacity_) drop_laggards();
    leaders_[size_++] = {log_time, (times_[i] - noise) - (logits_[i] + (log_time - noise)), items_[i]};
  }
}

void LogitRace::drop_laggards() {
  std::nth_element(leaders_, leaders_ + count_ - 1, leaders_ + size_);
  size_ = count_;
  limit_ = leaders_[count_ - 1].log_time;
}

bool LogitRace::finish(int64_t* out, Workers workers) {
  time_waiting();
  if (size_ < count_) return false;
  if (size_ > count_) drop_laggards();
  sort(leaders_, count_, workers);
  for (int64_t i = 0; i < count_; ++i) out[i] = leaders_[i].item;
  return true;
}

// Long runs are halved first, which lets threads and Ctrl-C in.
void LogitRace::sort(Runner* runners, int64_t size, Workers workers) {
  if (size <= kGrain) return std::sort(runners, runners + size);
  const int64_t edges[] = {0, size / 2, size};
  std::nth_element(runners, runners + edges[1], runners + size);
  workers.for_ranges(2, 1, [&](int64_t half, int64_t next) {
    sort(runners + edges[half], edges[next] - edges[half], workers.alone());
  });
}

}  // namespace pairkit::sampling
