// Writes each query's line of a radius search, from the distinct rows that lie within its radius.
#pragma once

#include "pairs/search/task.h"

namespace pairkit {

template <class T>
class Catches {
 public:
  // Within one set, k counts the query too. It is left out here, or else the k-th row is.
  Catches(const Call& call, const Search& search)
      : call_(call), k_(search.k), harvest_(search.harvest), writer_(search.harvest) {}

  void begin(const Task<T>& task) {
    task_ = &task;
    counts_ = call_.batch.matrix(call_.result, task.entry).from(task.window.column_begin, 0);
  }

  // Of pairs that are held on the way, or no longer. The harvest hears of them in bulk.
  void note(int64_t pairs) {
    if ((unnoted_ += pairs) > kBulk) harvest_->note(std::exchange(unnoted_, 0), call_.team);
  }

  // It reorders them.
  void write(int64_t query, Shortlist<T>& found) {
    auto& line = found.best;
    if (task_->rows->distinct.is_thinned()) add_copies(line);
    const Distinct& queries = task_->queries->distinct;
    // All copies first, so that too many are refused before any is written.
    int64_t copy = query;
    do note(std::max<int64_t>(std::min(std::ssize(line), k_) - call_.one_set(), 0));
    while ((copy = queries.next_copy(copy)));
    if (harvest_->only_counts()) return;
    const bool is_full = std::ssize(line) >= k_ && k_ < task_->m();
    if (harvest_->sorts() || is_full) found.keep_best(k_, scratch_, spare_);
    const int64_t last = is_full ? line.back().row : -1;
    if (!harvest_->sorts()) order_by_row(line);
    do {
      const auto is_itself = [&](const Measured<T>& pair) { return pair.row == query; };
      const int64_t left_out = !call_.one_set() ? -1 : !is_full || std::ranges::any_of(line, is_itself) ? query : last;
      const int64_t number = task_->entry * call_.n() + task_->window.column_begin + query;
      *counts_.row<int64_t>(query) = writer_.write<T>(number, line, task_->window.row_begin, left_out);
    } while ((query = queries.next_copy(query)));
  }

 private:
  static constexpr int64_t kBulk = 1 << 14, kMostCounted = 16 * kLanes<int32_t>;

  void add_copies(std::vector<Measured<T>>& line) const {
    for (int64_t i = 0, distinct = std::ssize(line); i < distinct; ++i) {
      Measured<T> pair = line[i];
      for (int64_t left = k_ - 1; left > 0 && (pair.row = task_->rows->distinct.next_copy(pair.row)); --left)
        line.push_back(pair);
    }
  }

  void order_by_row(std::vector<Measured<T>>& line) {
    if (std::ranges::is_sorted(line, {}, &Measured<T>::row)) return;
    spare_.resize(line.size());
    if (std::ssize(line) <= kMostCounted) return order_by_counting(line);
    for (int shift = 0; task_->m() >> shift; shift += 8) {
      int64_t starts[257] = {};
      for (const auto& pair : line) ++starts[(pair.row >> shift & 255) + 1];
      std::partial_sum(starts, starts + 256, starts);
      for (const auto& pair : line) spare_[starts[pair.row >> shift & 255]++] = pair;
      line.swap(spare_);
    }
  }

  // A row's place is the number below it.
  void order_by_counting(std::vector<Measured<T>>& line) {
    constexpr int lanes = kLanes<int32_t>;
    const int count = int(line.size());
    int32_t rows[kMostCounted + 2 * lanes], places[kMostCounted + 2 * lanes];
    for (int i = 0; i < count; ++i) rows[i] = int32_t(line[i].row);
    std::fill_n(rows + count, 2 * lanes, 0);
    for (int first = 0; first < count; first += 2 * lanes) {
      const Vec<int32_t> own[] = {load(rows + first), load(rows + first + lanes)};
      Vec<int32_t> below[2] = {};
      for (int i = 0; i < count; ++i) below[0] -= rows[i] < own[0], below[1] -= rows[i] < own[1];
      store(places + first, below[0]), store(places + first + lanes, below[1]);
    }
    for (int i = 0; i < count; ++i) spare_[places[i]] = line[i];
    line.swap(spare_);
  }

  const Call& call_;
  const int64_t k_;
  Harvest* const harvest_;
  Harvest::Writer writer_;
  const Task<T>* task_ = nullptr;
  Matrix counts_{};
  int64_t unnoted_ = 0;
  Buffer<T> scratch_;
  std::vector<Measured<T>> spare_;
};

}  // namespace pairkit
