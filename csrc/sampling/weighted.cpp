#include "sampling/weighted.h"

#include "sampling/envelope.h"
#include "sampling/logit_race.h"
#include "sampling/race.h"
#include "sampling/sprint.h"

namespace pairkit::sampling {
namespace {

// Draws from one row after another, reusing its scratch memory. No choice here may look at the thread count.
template <class T>
class RowSampler {
 public:
  RowSampler(int64_t size, int64_t count, bool replace, Workers workers)
      : size_(size), count_(count), replace_(replace), workers_(workers) {}

  bool draw(Streams streams, const T* weights, int64_t* out) {
    const bool distinct = !replace_ && count_ > 1;
    const bool searches = distinct || count_ < size_ / 2 + kAliasOverhead;
    if (!sums_.build(weights, size_, searches ? count_ : 1, workers_)) return false;
    if (distinct) {
      seen_.reset(size_);
      // The shortest round of searches costs more than a race among so few.
      int64_t taken = size_ <= kBatch / 2 ? 0 : drop_repeats(streams.first, out);
      if (taken < count_ && sprints()) taken = sprint(streams.second.retry(), weights, out, taken);
      return taken == count_ || race_.run(streams.second, weights, size_, seen_, count_ - taken, out + taken, workers_);
    }
    if (searches) {
      sums_.draw(streams.first, 0, count_, out, workers_);
    } else {
      AliasColumn* table = reserve_large(table_, size_);
      build_alias(weights, size_, sums_, table, workers_);
      draw_alias(streams, table, size_, count_, out, workers_);
    }
    return true;
  }

 private:
  // Setting up an alias table costs about this many searches, plus one for every two columns.
  static constexpr int64_t kAliasOverhead = 32;
  static constexpr int64_t kLongestRound = 1 << 16;

  // A sprint saves little where its forecast takes as long as a race, or where most items must arrive.
  bool sprints() const { return size_ > 4096 && count_ <= size_ / 2; }

  // Whether that many searches cost less than a sprint or a race for the `missing` items.
  bool worth_searching(double searches, int64_t missing) const {
    if (searches > size_ / 8. + 2.5 * missing) return false;
    // A sprint reads every weight once, and a search reads half a block.
    return !sprints() || searches <= 96 + size_ / (160. + sums_.block()) + 3. * missing;
  }

  // Extends out[0, taken). If it falls short, a race with fresh numbers can go on: exponential times forget.
  int64_t sprint(Stream stream, const T* weights, int64_t* out, int64_t taken) {
    const int64_t end = taken + sprint_.run(stream, weights, size_, seen_, count_ - taken, out + taken, workers_);
    if (end < count_) std::for_each(out + taken, out + end, [&](int64_t item) { seen_.insert(item); });
    return end;
  }

  // Draws with replacement, keeping first occurrences for as long as that is cheaper than a race. Stopping on
  // what has been drawn adds no bias: the next draw depends only on which items are left.
  int64_t drop_repeats(Stream stream, int64_t* out) {
    int64_t taken = 0, made = 0;
    double fresh_share = 1;
    while (taken < count_) {
      const int64_t missing = count_ - taken;
      const double expected = missing / fresh_share;
      // The second test bounds the loss when the share keeps falling.
      if (!worth_searching(expected, missing) || !worth_searching(made, count_)) break;
      // Rounds start short, to find out early that the weights are too skewed.
      auto longest = double(std::min({kLongestRound, made + 4096, size_ / 4 + 1}));
      // A long round's share hides how far it has fallen since, which matters where a sprint is cheap.
      if (sprints()) longest = std::min(longest, missing + made / 4.);
      const int64_t round = round_up(int64_t(std::min(expected, longest)), kBatch);
      int64_t* draws = draws_.reserve(round);
      sums_.draw(stream, made, round, draws, workers_);
      made += round;
      const int64_t before = std::exchange(taken, append_unseen(seen_, draws, round, out, taken, count_));
      fresh_share = (taken - before + 0.5) / round;
    }
    return taken;
  }

  int64_t size_, count_;
  bool replace_;
  Workers workers_;
  Cumulative<T> sums_;
  Buffer<AliasColumn> table_;
  Buffer<int64_t> draws_;
  SeenBits seen_;
  Sprint sprint_;
  Race race_;
};

// The same for logits.
template <class T>
class LogitSampler {
 public:
  LogitSampler(int64_t size, int64_t count, bool replace, Workers workers)
      : size_(size),
        count_(count),
        distinct_(!replace && count > 1),
        workers_(workers),
        envelope_(size, depth()),
        by_weights_(size, count, replace, workers) {}

  bool draw(Streams streams, const T* logits, int64_t* out) {
    if (!envelope_.read(logits, workers_) || !envelope_.weigh(workers_)) return false;
    const bool has_all_weights = envelope_.depth() == 1;
    if (has_all_weights && (!distinct_ || weights_suffice()))
      return by_weights_.draw(streams, envelope_.weights(), out);
    if (!distinct_) {
      keep_repeats(streams, out);
      return true;
    }
    seen_.reset(size_);
    const int64_t taken = has_all_weights ? 0 : drop_repeats(streams, out);
    return taken == count_ ||
           race_.run(streams.second.retry(), logits, size_, seen_, count_ - taken, out + taken, workers_);
  }

 private:
  int64_t depth() const {
    const int64_t best = Envelope<T>::best_depth(size_, count_);
    // Distinct draws weigh the groups again and again, so there must be far fewer of them than items.
    return distinct_ && best < 8 ? 1 : best;
  }

  // Whether, up to the last draw, some weight is left that is 2^200 times any that underflowed.
  bool weights_suffice() const {
    const double* weights = envelope_.weights();
    int64_t large = 0;
    for (int64_t i = 0; i < size_ && large < count_; ++i) large += weights[i] > 0x1p-800;
    return large == count_;
  }

  void keep_repeats(Streams streams, int64_t* out) {
    envelope_.prepare(count_, workers_);
    for (int64_t batch = 0, taken = 0, accepted[kBatch]; taken < count_; ++batch) {
      const int found = try_batch(streams, batch, accepted);
      for (int i = 0; i < found && taken < count_; ++i) out[taken++] = accepted[i];
    }
  }

  int try_batch(Streams streams, int64_t batch, int64_t* accepted) const {
    if (batch % 1024 == 1023) workers_.allow_interrupt();
    return envelope_.try_batch(streams, batch, accepted, workers_);
  }

  // Keeps first occurrences until that has cost as much as a race. The envelope follows the logits that are left, so
  // they may be any distance below those that were drawn.
  int64_t drop_repeats(Streams streams, int64_t* out) {
    int64_t taken = 0, lowered = 0, accepted[kBatch], trials_left = size_ / 4;
    envelope_.prepare(count_, workers_);
    for (int64_t batch = 0; trials_left > 0; ++batch, trials_left -= kBatch) {
      const int found = try_batch(streams, batch, accepted);
      bool is_loose = false;
      for (int i = 0; i < found; ++i) {
        if (!seen_.insert(accepted[i])) continue;
        out[taken++] = accepted[i];
        if (taken == count_) return taken;
        is_loose = envelope_.spend(accepted[i]);
      }
      if (!is_loose) continue;
      for (; lowered < taken; ++lowered) envelope_.lower(out[lowered], seen_);
      if (!envelope_.weigh(workers_)) break;
      envelope_.prepare(count_ - taken, workers_);
      trials_left -= envelope_.groups() / Envelope<T>::kGroupsPerTrial;
    }
    return taken;
  }

  int64_t size_, count_;
  bool distinct_;
  Workers workers_;
  Envelope<T> envelope_;
  RowSampler<double> by_weights_;
  SeenBits seen_;
  LogitRace race_;
};

int64_t row_offset(const Array& weights, int64_t row) {
  int64_t offset = 0;
  for (int dim = weights.dims - 2; dim > 0; row /= weights.shape[dim--]) {
    offset += row % weights.shape[dim] * weights.strides[dim];
  }
  return offset + row * weights.strides[0];
}

template <class T, template <class> class Sampler = RowSampler>
bool draw_rows(const Seed& seed, const Array& weights, int64_t count, bool replace, int64_t* out, Workers workers) {
  const int64_t size = weights.size(-1), rows = weights.elements() / size;
  // In units of reading one weight.
  const int64_t row_cost = size + 64 * count + 256, grain = ceil_div(1 << 17, row_cost);
  // Whole rows need no hand-overs, but a few long ones would leave threads idle.
  const bool share_rows = row_cost < 1 << 20 || rows >= 2 * workers.shards(rows, 1) + 2;
  std::atomic<bool> valid{true};
  (share_rows ? workers : workers.alone()).for_ranges(rows, grain, [&](int64_t begin, int64_t end) {
    Sampler<T> sampler(size, count, replace, share_rows && rows >= 2 * grain ? workers.alone() : workers);
    for (int64_t row = begin; row < end && valid; ++row) {
      const T* from = weights.as<T>() + row_offset(weights, row);
      if (!sampler.draw(Streams(seed, row), from, out + row * count)) valid = false;
    }
  });
  return valid;
}

template <class T>
bool tabulate(const T* weights, int64_t size, AliasColumn* table, Workers workers) {
  Cumulative<T> sums;
  if (!sums.build(weights, size, 1, workers)) return false;
  build_alias(weights, size, sums, table, workers);
  return true;
}

}  // namespace

bool draw_weighted(const Seed& seed, const Array& weights, int64_t count, bool replace, int64_t* out, Workers workers) {
  const auto draw = weights.dtype == Dtype::kFloat32 ? draw_rows<float> : draw_rows<double>;
  return draw(seed, weights, count, replace, out, workers);
}

bool draw_logits(const Seed& seed, const Array& logits, int64_t count, bool replace, int64_t* out, Workers workers) {
  // In the order of Dtype.
  constexpr std::array kDraws{draw_rows<HalfLogit, LogitSampler>, draw_rows<BrainLogit, LogitSampler>,
                              draw_rows<float, LogitSampler>, draw_rows<double, LogitSampler>};
  return kDraws[int(logits.dtype)](seed, logits, count, replace, out, workers);
}

bool tabulate_alias(const Array& weights, AliasColumn* table, Workers workers) {
  return weights.dtype == Dtype::kFloat32 ? tabulate(weights.as<float>(), weights.size(0), table, workers)
                                          : tabulate(weights.as<double>(), weights.size(0), table, workers);
}

}  // namespace pairkit::sampling
