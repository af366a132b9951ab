// Exactly uniform draws from [0, population), for any population below 2^63.
#pragma once

#include "sampling/philox.h"
#include "sampling/workers.h"

namespace pairkit::sampling {

// Lemire's method: the high half of word * population, unless the low half falls in the remainder that would
// favour some results.
class UniformDraws {
 public:
  static constexpr int kGroup = 2 * kBatch;

  UniformDraws(Stream stream, int64_t population);

  // Draws [begin, end) of the sequence. `begin` is a multiple of kGroup.
  void fill(int64_t begin, int64_t end, int64_t* out) const;

 private:
  bool try_narrow_group(int64_t group, int64_t* out) const;
  void fill_group(int64_t group, int64_t* out) const;

  Stream stream_;
  uint64_t population_;
  bool narrow_;  // whether a draw takes half a word
  uint64_t remainder_;
};

void draw_uniform(const Seed& seed, int64_t population, int64_t count, int64_t* out, Workers workers);

// Without replacement, in O(count) time and memory. count <= population.
void draw_uniform_distinct(const Seed& seed, int64_t population, int64_t count, int64_t* out, Workers workers);

// That many independent samples without replacement, one after another.
void draw_uniform_rows(const Seed& seed, int64_t population, int64_t rows, int64_t count, int64_t* out,
                       Workers workers);

}  // namespace pairkit::sampling
