// The screen's register tiles: rounded rows against a panel of rounded queries.
#pragma once

#include "pairs/reduce.h"
#include "pairs/search/digits.h"

namespace pairkit {

inline constexpr int kScreenStrip = kStrip<float>;

// A panel of queries as the register tiles read it. Each vector of queries has its digits as [chunk][1 + step], where
// a step is four features. Each chunk starts with what cancels the rows' offset.
class RoundedPanel {
 public:
  explicit RoundedPanel(int64_t d)
      : steps_(ceil_div(d, 4)),
        chunk_(byte_instructions().product == ByteProduct::kHalves ? kHalvesChunk / 4 : steps_),
        stride_(steps_ + ceil_div(steps_, chunk_)) {}

  // round(first, count, digits, facts) rounds some of the queries.
  template <class Round>
  void fill(int count, Round round) {
    vectors_ = int(ceil_div(count, kLanes<float>));
    Quads* digits = digits_.reserve(vectors_ * stride_);
    Facts* facts = facts_.reserve(vectors_);
    int32_t* lines = lines_.reserve(kLanes<float> * steps_);
    Rounded rounded[kLanes<float>];
    std::fill_n(digits + (vectors_ - 1) * stride_, stride_, Quads{});
    facts[vectors_ - 1] = Facts{};
    for (int c = 0; c < count; ++c) {
      const int lane = c % kLanes<float>;
      if (lane == 0) round(c, std::min(count - c, kLanes<float>), reinterpret_cast<uint8_t*>(lines), rounded);
      const Rounded& query = rounded[lane];
      const int32_t* line = lines + lane * steps_;
      Facts& own = facts[c / kLanes<float>];
      own.step[lane] = query.step, own.error[lane] = query.error, own.length[lane] = query.length;
      own.least[lane] = query.least, own.slack[lane] = query.slack;
      Quads* to = digits + c / kLanes<float> * stride_;
      for (int64_t begin = 0; begin < steps_; begin += chunk_) {
        ++to;
        for (int64_t s = begin, end = std::min(begin + chunk_, steps_); s < end; ++s) (*to++)[lane] = line[s];
      }
    }
    const bool halves = byte_instructions().product == ByteProduct::kHalves;
    halves ? cancel_offset<ByteProduct::kHalves>() : cancel_offset<ByteProduct::kWhole>();
  }

  // Fills a plane of one strip with lower bounds. The plane has room for whole register tiles.
  void bound(int first, const uint8_t* digits, const Rounded* facts, int rows, Ahead& ahead, float* plane) const {
    const bool halves = byte_instructions().product == ByteProduct::kHalves;
    const int begin = first / kLanes<float>, end = std::min(begin + kStripVectors, vectors_);
    for_groups<kStripVectors>(begin, end, [&]<int Vectors>(int64_t v) {
      const auto kernel = halves ? &RoundedPanel::bound_vectors<ByteProduct::kHalves, Vectors>
                                 : &RoundedPanel::bound_vectors<ByteProduct::kWhole, Vectors>;
      (this->*kernel)(v, digits, facts, rows, ahead, plane + (v - begin) * kLanes<float>);
    });
  }

  PK_INLINE Vec<float> upper(int first, const Rounded& row, Vec<float> lower) const {
    const Facts& own = facts_.data()[unsigned(first) / kLanes<float>];
    return lower + 2 * (own.error * row.length + own.length * row.error) + (own.slack + row.slack);
  }

 private:
  struct Facts {
    Vec<float> step, error, length, least, slack;
  };

  template <ByteProduct Product>
  void cancel_offset() {
    Quads* at = digits_.data();
    for (int v = 0; v < vectors_; ++v) {
      for (int64_t left = steps_; left > 0; left -= chunk_) {
        Quads *start = at++, total{};
        for (int64_t s = std::min(left, chunk_); s > 0; --s) {
          total = add_products<Product>(total, Quads(Bytes{} + uint8_t{kByteOffset}), *at++);
        }
        *start = negated_sums<Product>(total);
      }
    }
  }

  template <ByteProduct Product, int Vectors>
  __attribute__((noinline)) void bound_vectors(int64_t first, const uint8_t* digits, const Rounded* facts, int rows,
                                               Ahead& ahead, float* plane) const {
    const int64_t steps = steps_, chunk = chunk_, stride = stride_, row_bytes = 4 * steps;
    const Facts* own = facts_.data() + first;
    for (; rows > 0; rows -= kDigitRows, digits += kDigitRows * row_bytes, facts += kDigitRows) {
      ahead.step();
      const Quads* columns = digits_.data() + first * stride;
      const uint8_t* at = digits;
      // Earlier chunks wait in the plane, as the registers are full.
      const auto waiting = [&](int r, int v) { return plane + r * kScreenStrip + v * kLanes<float>; };
      for (int64_t left = steps; left > 0; left -= chunk) {
        Quads total[kDigitRows][Vectors];
        PK_UNROLL
        for (int r = 0; r < kDigitRows; ++r) {
          PK_UNROLL
          for (int v = 0; v < Vectors; ++v) total[r][v] = columns[v * stride];
        }
        ++columns;
        const Quads* end = columns + std::min(left, chunk);
        do {
          Quads column[Vectors];
          PK_UNROLL
          for (int v = 0; v < Vectors; ++v) column[v] = in_register(columns[v * stride]);
          PK_UNROLL
          for (int r = 0; r < kDigitRows; ++r) {
            int32_t four;
            std::memcpy(&four, at + r * row_bytes, sizeof four);
            PK_UNROLL
            for (int v = 0; v < Vectors; ++v) total[r][v] = add_products<Product>(total[r][v], splat(four), column[v]);
          }
          at += 4;
        } while (++columns < end);
        const auto each = [&](auto finish) __attribute__((always_inline)) {
          PK_UNROLL
          for (int r = 0; r < kDigitRows; ++r) {
            PK_UNROLL
            for (int v = 0; v < Vectors; ++v) store(waiting(r, v), finish(whole_sums<Product>(total[r][v]), r, v));
          }
        };
        if (left == steps) {
          each([](Quads sum, int, int) { return Vec<float>(sum); });
        } else {
          each([&](Quads sum, int r, int v) { return Vec<float>(sum + Quads(load(waiting(r, v)))); });
        }
      }
      PK_UNROLL
      for (int r = 0; r < kDigitRows; ++r) {
        const Rounded row = facts[r];
        PK_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const auto product = __builtin_convertvector(Quads(load(waiting(r, v))), Vec<float>) * own[v].step;
          Vec<float> lower = mul_add(-own[v].error, splat(row.length), own[v].least + row.least);
          lower = mul_add(-own[v].length, splat(row.error), lower);
          store(waiting(r, v), mul_add(-product, splat(row.step), lower));
        }
      }
      plane += kDigitRows * kScreenStrip;
    }
  }

  const int64_t steps_, chunk_, stride_;
  int vectors_ = 0;
  Buffer<Quads> digits_;
  Buffer<Facts> facts_;
  Buffer<int32_t> lines_;
};

}  // namespace pairkit
