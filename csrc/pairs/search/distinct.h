// The rows of a set, less those that are masked or that equal an earlier one. Equal rows tie, so no bound can tell them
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
  // Rows are equal if their labels are too, unless those have no data.
  struct Rows {
    Matrix points, labels;
  };

  // All the rows, or those of a mask that has data, until thin().
  void reset(int64_t count, int64_t d, const Matrix& mask = {});

  // Whether a sample suggests that the typical row has this many copies. The more they are, the less it costs.
  bool has_copies(const Rows& rows, double copies) const;
  void thin(const Rows& rows, const Crew& crew);
  // In place of that, for rows that are read only a few times: one pass that drops most copies after the k-th of the
  // commonest rows, and links none.
  void trim(const Rows& rows, int64_t k, const Crew& crew);

  // The rows that the mask leaves, copies and all, in order.
  int64_t unmasked_count() const { return unmasked_count_; }
  int64_t unmasked(int64_t i) const {
    return unmasked_count_ == count_ ? i : unmasked_.empty() ? firsts_[i] : unmasked_[i];
  }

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
  int64_t count_ = 0, unmasked_count_ = 0, size_ = 0, d_ = 0;
  // The unmasked rows are the firsts, until copies are dropped from those.
  std::vector<uint32_t> firsts_, next_, unmasked_;
};

}  // namespace pairkit
