#include "sampling/uniform.h"

#include "sampling/seen.h"

namespace pairkit::sampling {
namespace {

using Wide = unsigned __int128;

// Above this, half words are rejected often enough that whole ones are faster.
constexpr int64_t kNarrowPopulation = 1 << 24;
// Up to this many items per draw, a bit for each takes no more memory than a table of the draws.
constexpr int64_t kItemsPerDrawForBits = 256;

template <class Seen>
void draw_until_distinct(const UniformDraws& draws, Seen& seen, int64_t count, int64_t* out, Workers workers) {
  constexpr int64_t kRound = 16 * UniformDraws::kGroup;
  int64_t candidates[kRound];
  for (int64_t taken = 0, made = 0, round = 1; taken < count; ++round) {
    const int64_t size = std::min(kRound, round_up(count - taken, UniformDraws::kGroup));
    draws.fill(made, made + size, candidates);
    made += size;
    taken = append_unseen(seen, candidates, size, out, taken, count);
    if (round % 64 == 0) workers.allow_interrupt();
  }
}

uint64_t draw_below(uint64_t bound, uint64_t word, Stream stream, int64_t position) {
  Wide product = Wide{word} * bound;
  // The remainder is below the bound, so the division almost never runs.
  while (uint64_t(product) < bound && uint64_t(product) < -bound % bound) {
    uint64_t words[kBatch];
    stream = stream.retry();
    stream.fill(position / kBatch, words);
    product = Wide{words[position % kBatch]} * bound;
  }
  return product >> 64;
}

// The first `count` steps of a Fisher-Yates shuffle.
void shuffle_out(Stream stream, int64_t* items, int64_t size, int64_t count, int64_t* out, Workers workers) {
  workers.alone().for_ranges(count, 1 << 16, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kBatch) {
      const int64_t steps = std::min<int64_t>(kBatch, end - begin);
      uint64_t picks[kBatch];
      stream.fill(begin / kBatch, picks);
      for (int64_t i = 0, step = begin; i < steps; ++i, ++step) {
        picks[i] = step + draw_below(size - step, picks[i], stream, step);
        __builtin_prefetch(items + picks[i]);
      }
      for (int64_t i = 0; i < steps; ++i) out[begin + i] = std::exchange(items[picks[i]], items[begin + i]);
    }
  });
}

void draw_distinct_row(Streams streams, int64_t population, int64_t count, int64_t* out, Workers workers) {
  const UniformDraws draws(streams.first, population);
  if (population / kItemsPerDrawForBits > count) {
    SeenTable seen(count, workers);
    return draw_until_distinct(draws, seen, count, out, workers);
  }
  SeenBits seen;
  seen.reset(population);
  // Past three quarters most draws are repeats, and shuffling the unseen items is cheaper.
  const int64_t unseen = population / 4, taken = std::min(count, population - unseen);
  draw_until_distinct(draws, seen, taken, out, workers);
  if (taken == count) return;
  Buffer<int64_t> buffer;
  int64_t* rest = reserve_large(buffer, unseen);
  for (int64_t first = 0, size = 0; size < unseen; first += 64) {
    for (uint64_t bits = ~*seen.place(first); bits && size < unseen; bits &= bits - 1) {
      rest[size++] = first + std::countr_zero(bits);
    }
  }
  shuffle_out(streams.second, rest, unseen, count - taken, out + taken, workers);
}

}  // namespace

UniformDraws::UniformDraws(Stream stream, int64_t population)
    : stream_(stream),
      population_(population),
      narrow_(population <= kNarrowPopulation),
      remainder_((narrow_ ? uint64_t{1} << 32 : -population_) % population_) {}

void UniformDraws::fill(int64_t begin, int64_t end, int64_t* out) const {
  for (int64_t partial[kGroup]; begin < end; begin += kGroup, out += kGroup) {
    int64_t* to = end - begin >= kGroup ? out : partial;
    if (!narrow_ || !try_narrow_group(begin / kGroup, to)) fill_group(begin / kGroup, to);
    if (to == partial) std::copy_n(partial, end - begin, out);
  }
}

// What fill_group gives when no word is rejected.
bool UniformDraws::try_narrow_group(int64_t group, int64_t* out) const {
  uint64_t words[kBatch];
  stream_.fill(group, words);
  const Words population = splat(population_), remainder = splat(remainder_);
  Words shortfall{};
  for (int i = 0; i < kBatch; i += kLanes<uint64_t>) {
    PK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Words product = multiply_low_halves(load(words + i) >> 32 * half, population);
      shortfall |= (product & 0xffffffff) - remainder;
      store(out + half * kBatch + i, Vec<int64_t>(product >> 32));
    }
  }
  return !lane_mask(Vec<int64_t>(shortfall) < 0);
}

void UniformDraws::fill_group(int64_t group, int64_t* out) const {
  static_assert(kGroup == 64, "one bit for each draw");
  Stream stream = stream_;
  for (uint64_t pending = ~uint64_t{0}; pending; stream = stream.retry()) {
    uint64_t words[kGroup];
    if (narrow_) {
      // With the halves moved to the top, the product's two words are those of the 32-bit method.
      stream.fill(group, words);
      for (int i = 0; i < kBatch; ++i) words[kBatch + i] = words[i] >> 32 << 32, words[i] <<= 32;
    } else {
      for (int half = 0; half < 2; ++half) stream.fill(2 * group + half, words + half * kBatch);
    }
    const uint64_t remainder = narrow_ ? remainder_ << 32 : remainder_;
    for (uint64_t left = std::exchange(pending, 0); left; left &= left - 1) {
      const int i = std::countr_zero(left);
      const Wide product = Wide{words[i]} * population_;
      out[i] = int64_t(product >> 64);
      pending |= uint64_t{uint64_t(product) < remainder} << i;
    }
  }
}

void draw_uniform(const Seed& seed, int64_t population, int64_t count, int64_t* out, Workers workers) {
  const UniformDraws draws(Streams(seed, 0).first, population);
  workers.for_ranges(count, 1 << 14, [&](int64_t begin, int64_t end) { draws.fill(begin, end, out + begin); });
}

void draw_uniform_distinct(const Seed& seed, int64_t population, int64_t count, int64_t* out, Workers workers) {
  draw_distinct_row(Streams(seed, 0), population, count, out, workers);
}

void draw_uniform_rows(const Seed& seed, int64_t population, int64_t rows, int64_t count, int64_t* out,
                       Workers workers) {
  workers.for_ranges(rows, ceil_div(1 << 14, count), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      draw_distinct_row(Streams(seed, row), population, count, out + row * count, workers.alone());
    }
  });
}

}  // namespace pairkit::sampling
