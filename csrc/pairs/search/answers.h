// Writes each query's line of the result, from the nearest of the distinct rows.
#pragma once

#include "pairs/search/task.h"

namespace pairkit {

template <class T>
class Answers {
 public:
  // Within one set, k counts the query too. It is left out here, or else the last row is.
  Answers(const Call& call, int64_t k) : call_(call), k_(k), rows_(k) {}

  void begin(const Task<T>& task) {
    task_ = &task;
    result_ = call_.batch.matrix(call_.result, task.entry).from(task.window.column_begin, 0);
  }

  // From k rows in order, of which none has a copy. Those that are missing are kMissing.
  template <class Row>
  PK_INLINE void write(int64_t query, Row row) const {
    do {
      int64_t* line = result_.row<int64_t>(query);
      const int64_t itself = call_.one_set() ? query : -1, first = task_->window.row_begin;
      for (int64_t to = 0, from = 0, end = k_ - call_.one_set(); to < end; ++to, ++from) {
        from += row(from) == itself;
        line[to] = std::max<int64_t>(first + row(from), -1);
      }
    } while ((query = task_->queries->distinct.next_copy(query)));
  }

  // From at most k, in order.
  void write_measured(int64_t query, std::span<const Measured<T>> best) {
    const Distinct& distinct = task_->rows->distinct;
    rows_.clear();
    for (auto tie = best.begin(), end = tie; tie != best.end() && std::ssize(rows_) < k_; tie = end) {
      const int64_t first = std::ssize(rows_), room = k_ - first;
      for (; end != best.end() && end->value == tie->value; ++end) {
        int64_t row = end->row, left = room - (end - tie);
        if (left > 0) rows_.push_back(row);
        while (--left > 0 && (row = task_->filter.next_copy(query, row))) rows_.push_back(row);
        // The copies of rows that tie take turns.
        if (distinct.is_thinned() && end != tie && std::ssize(rows_) > k_ + room) keep_lowest(first);
      }
      if (distinct.is_thinned() && end - tie > 1) keep_lowest(first);
    }
    if (std::ssize(rows_) < k_) fill(query);
    write(query, [&](int64_t rank) { return rows_[rank]; });
  }

 private:
  static constexpr int64_t kMissing = std::numeric_limits<int64_t>::min();

  void keep_lowest(int64_t first) {
    std::sort(rows_.begin() + first, rows_.end());
    rows_.resize(std::min<int64_t>(std::ssize(rows_), k_));
  }

  // The other rows are at NaN or beyond the query's limit, so the lowest come first.
  void fill(int64_t query) {
    const Distinct& distinct = task_->rows->distinct;
    taken_ = rows_;
    std::ranges::sort(taken_);
    auto next = taken_.begin();
    for (int64_t i = 0; i < distinct.unmasked_count() && std::ssize(rows_) < k_; ++i) {
      const int64_t row = distinct.unmasked(i);
      if (next != taken_.end() && *next == row) {
        ++next;
      } else if (task_->filter.admits(query, row)) {
        rows_.push_back(row);
      }
    }
    rows_.resize(k_, kMissing);
  }

  const Call& call_;
  const int64_t k_;
  const Task<T>* task_ = nullptr;
  Matrix result_{};
  std::vector<int64_t> rows_, taken_;
};

}  // namespace pairkit
