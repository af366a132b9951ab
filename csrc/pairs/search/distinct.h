// The rows of a set, less those that equal an earlier one. Equal rows tie, so no bound can tell them
// apart, and equal queries have equal answers. A search therefore meets only the first of each.
#pragma once

#include <vector>

#include "pairs/points.h"
#include "pairs/search/crew.h"

namespace pairkit {

// Trees, screens and lists of rows count in 32 bits.
inline constexpr int64_t kMostNumbered = std::numeric_limits<int32_t>::max();

class Distinct {
 public:
  // All the rows, until thin().
  void reset(int64_t count, int64_t d) { size_ = count, d_ = d, firsts_.clear(), next_.clear(); }

  // Whether a sample suggests that the typical row has this many copies. The more they are, the less it costs.
  bool has_copies(const Matrix& matrix, double copies) const;
  void thin(const Matrix& matrix, const Crew& crew);
  // In place of that, for rows that are read only a few times: one pass that drops most copies after the k-th of the
  // commonest rows, and links none.
  void trim(const Matrix& matrix, int64_t k, const Crew& crew);

  int64_t size() const { return size_; }
  bool is_thinned() const { return !next_.empty(); }
  // The number of the row at a place.
  int64_t operator[](int64_t place) const { return firsts_.empty() ? place : firsts_[place]; }
  // The next row that equals this one, or 0.
  int64_t next_copy(int64_t row) const { return is_thinned() ? next_[row] : 0; }

  template <class T>
  void load(const Matrix& matrix, int64_t first, int count, Points<T>& to) const {
    if (firsts_.empty()) return to.load(matrix, first, count, d_);
    to.load_each([&](int i) { return matrix.from(firsts_[first + i], 0); }, count, d_);
  }

 private:
  int64_t size_ = 0, d_ = 0;
  std::vector<uint32_t> firsts_, next_;
};

}  // namespace pairkit
