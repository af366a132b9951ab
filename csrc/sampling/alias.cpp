#include "sampling/alias.h"

#include <bit>

#include "sampling/uniform.h"

namespace pairkit::sampling {
namespace {

constexpr int kCoinBits = 62;
constexpr int64_t kAliasGrain = 1 << 16;

// Walks, in order, over the items whose mass is above a full column (`Heavy`) or below it. Testing 64 at a
// time avoids a mispredicted branch for each.
template <bool Heavy>
class Cursor {
 public:
  Cursor(const uint64_t* heavy, int64_t size) : heavy_(heavy), size_(size) {}

  // The next item, or at least `size` when there is none.
  int64_t next() {
    while (!bits_) {
      if ((first_ += 64) >= size_) return size_;
      bits_ = Heavy ? heavy_[first_ / 64] : ~heavy_[first_ / 64];
    }
    return first_ + std::countr_zero(std::exchange(bits_, bits_ & (bits_ - 1)));
  }

 private:
  const uint64_t* heavy_;
  int64_t size_, first_ = -64;
  uint64_t bits_ = 0;
};

}  // namespace

template <class T>
void build_alias(const T* weights, int64_t size, const Cumulative<T>& sums, AliasColumn* table, Workers workers) {
  const int shift = std::bit_width(uint64_t(size));
  const int64_t full = int64_t{1} << (kCoinBits - shift);
  const double scale = sums.scale(), mass_per_weight = double(full * size) / sums.total();

  // First `keep` holds each item's whole mass. Rounding is made up by the heaviest, which notices least.
  int64_t missing = full * size, heaviest = 0, most = 0;
  Buffer<uint64_t> buffer;
  uint64_t* heavy = buffer.reserve(ceil_div(size, 64));
  workers.alone().for_ranges(size, kAliasGrain, [&](int64_t begin, int64_t end) {
    int64_t sum = 0;
    for (; begin < end; begin += 64) {
      uint64_t bits = 0;
      for (int64_t i = begin; i < std::min(begin + 64, end); ++i) {
        const auto mass = int64_t(weights[i] * scale * mass_per_weight + 0.5);
        table[i] = {mass, i};
        sum += mass;
        bits |= uint64_t{mass > full} << (i - begin);
        if (mass > most) most = mass, heaviest = i;
      }
      heavy[begin / 64] = bits;
    }
    missing -= sum;
  });
  if (((table[heaviest].keep += missing) > full) != (most > full)) heavy[heaviest / 64] ^= uint64_t{1} << heaviest % 64;

  // The current heavy item tops up light columns until it is light itself; then the next heavy one tops it
  // up.
  Cursor<false> lights(heavy, size);
  Cursor<true> heavies(heavy, size);
  int64_t donor = heavies.next(), left = donor < size ? table[donor].keep : 0;
  for (int64_t light, steps = 1; (light = lights.next()) < size; ++steps) {
    const int64_t mass = table[light].keep;
    table[light] = {mass << shift, donor < size ? donor : light};
    for (left -= full - mass; left <= full && donor < size;) {
      const int64_t next = heavies.next();
      table[donor] = {left << shift, next < size ? next : donor};
      if ((donor = next) < size) left += table[donor].keep - full;
    }
    if (steps % kAliasGrain == 0) workers.allow_interrupt();
  }
}

template void build_alias(const float*, int64_t, const Cumulative<float>&, AliasColumn*, Workers);
template void build_alias(const double*, int64_t, const Cumulative<double>&, AliasColumn*, Workers);

void draw_alias(Streams streams, const AliasColumn* table, int64_t size, int64_t count, int64_t* out, Workers workers) {
  const UniformDraws columns(streams.first, size);
  workers.for_ranges(count, 1 << 12, [&](int64_t begin, int64_t end) {
    columns.fill(begin, end, out + begin);
    for (; begin < end; begin += kBatch) {
      uint64_t coins[kBatch];
      streams.second.fill(begin / kBatch, coins);
      for (int64_t i = begin; i < std::min(begin + kBatch, end); ++i) {
        if (i + kBatch < end) __builtin_prefetch(table + out[i + kBatch]);
        const AliasColumn column = table[out[i]];
        const int64_t kept = -int64_t{int64_t(coins[i - begin] >> (64 - kCoinBits)) < column.keep};
        out[i] = (out[i] & kept) | (column.alias & ~kept);
      }
    }
  });
}

}  // namespace pairkit::sampling
