// Writes each query's line of a radius search, from the distinct rows that lie within its radius.
#pragma once

#include "pairs/search/task.h"

namespace pairkit {

// Rows with their values. Both arrays have room for two more vectors.
template <class T>
struct Line {
  static constexpr int kSlack = 2 * kLanes<int32_t>;

  T* values;
  int32_t* rows;
  int64_t count;
};

template <class T>
class Catches {
  using Found = Harvest::Found<T>;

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
    auto& pairs = found.best;
    if (task_->rows->distinct.is_thinned()) add_copies(query, pairs);
    if (!is_kept(query, std::ssize(pairs))) return;
    const bool is_full = fills(std::ssize(pairs));
    if (harvest_->sorts() || is_full) found.keep_best(k_, scratch_, spare_);
    const int64_t count = std::ssize(pairs);
    const Line<T> line{scratch_.reserve(count + Line<T>::kSlack), rows_.reserve(count + Line<T>::kSlack), count};
    for (int64_t i = 0; i < count; ++i) line.values[i] = pairs[i].value, line.rows[i] = int32_t(pairs[i].row);
    write_copies(query, line, is_full);
  }

  void write(int64_t query, const Line<T>& line) {
    if (task_->rows->distinct.is_thinned() || harvest_->sorts() || fills(line.count)) {
      listed_.best.resize(line.count);
      for (int64_t i = 0; i < line.count; ++i)
        listed_.best[i] = {line.values[i], task_->filter.first_copy(query, line.rows[i])};
      return write(query, listed_);
    }
    if (is_kept(query, line.count)) write_copies(query, line, false);
  }

 private:
  static constexpr int kWays = kLanes<int32_t>, kMostVectors = 6;
  static constexpr int64_t kBulk = 1 << 14, kMostCounted = 24 * kWays;
  using Rows = Vec<int32_t>;

  bool fills(int64_t count) const { return count >= k_ && k_ < task_->m(); }

  void add_copies(int64_t query, std::vector<Measured<T>>& pairs) const {
    for (int64_t i = 0, distinct = std::ssize(pairs); i < distinct; ++i) {
      Measured<T> pair = pairs[i];
      for (int64_t left = k_ - 1; left > 0 && (pair.row = task_->filter.next_copy(query, pair.row)); --left)
        pairs.push_back(pair);
    }
  }

  // It notes all the query's copies first, so that too many are refused before any is written.
  bool is_kept(int64_t query, int64_t count) {
    do note(std::max<int64_t>(std::min(count, k_) - call_.one_set(), 0));
    while ((query = task_->queries->distinct.next_copy(query)));
    return count > 0 && !harvest_->only_counts();
  }

  // A full line is in the order of its values.
  void write_copies(int64_t query, const Line<T>& line, bool is_full) {
    do {
      const bool has_itself = !is_full || std::find(line.rows, line.rows + line.count, query) < line.rows + line.count;
      const int32_t left_out = !call_.one_set() ? -1 : has_itself ? int32_t(query) : line.rows[line.count - 1];
      Found* to = writer_.open<T>(task_->entry * call_.n() + task_->window.column_begin + query, line.count);
      const bool counts = !harvest_->sorts() && line.count <= kMostCounted;
      const int64_t count = counts ? place_by_counting(line, left_out, to) : copy(line, left_out, to);
      if (!harvest_->sorts() && !counts) order_by_digits({to, size_t(count)});
      *counts_.row<int64_t>(query) = count;
    } while ((query = task_->queries->distinct.next_copy(query)));
  }

  int64_t copy(const Line<T>& line, int32_t left_out, Found* to) const {
    int64_t count = 0;
    for (int64_t i = 0, first = task_->window.row_begin; i < line.count; ++i) {
      to[count] = {uint32_t(first + line.rows[i]), line.values[i]};
      count += line.rows[i] != left_out;
    }
    return count;
  }

  // A row's place is the number below it. The one that is left out goes last.
  int64_t place_by_counting(const Line<T>& line, int32_t left_out, Found* to) const {
    const int count = int(line.count);
    int32_t keys[kMostCounted], places[kMostCounted];
    Rows is_out{};
    for (int first = 0; first < count; first += kWays) {
      const Rows own = load(line.rows + first), out = own == left_out, past = lane_numbers<Rows>() >= count - first;
      store(keys + first, (out | past) ? splat(std::numeric_limits<int32_t>::max()) : own), is_out |= out & ~past;
    }
    for (int first = 0; first < count; first += kMostVectors * kWays) {
      count_below<kMostVectors>(keys, count, first, places);
    }
    const uint32_t first = uint32_t(task_->window.row_begin);
    const T* values = line.values;
    for (int i = 0; i < count; ++i) to[places[i]] = {first + keys[i], values[i]};
    return count - (lane_mask(is_out) != 0);
  }

  // For the keys from `first` on, in one pass if they fill no more than so many vectors.
  template <int Vectors>
  PK_INLINE static void count_below(const int32_t* keys, int count, int first, int32_t* places) {
    if constexpr (Vectors > 1) {
      if (count - first <= (Vectors - 1) * kWays) return count_below<Vectors - 1>(keys, count, first, places);
    }
    Rows own[Vectors], below[Vectors] = {};
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) own[v] = load(keys + first + v * kWays);
    // Whole vectors, whose padding is below nothing, make the loop's end easier to predict.
    for (const int32_t *key = keys, *end = keys + round_up(count, kWays); key < end; key += 4) {
      PK_UNROLL
      for (int i = 0; i < 4; ++i) {
        PK_UNROLL
        for (int v = 0; v < Vectors; ++v) below[v] = in_register(below[v] - (key[i] < own[v]));
      }
    }
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) store(places + first + v * kWays, below[v]);
  }

  void order_by_digits(std::span<Found> line) {
    if (std::ranges::is_sorted(line, {}, [](const Found& pair) { return pair.row; })) return;
    std::span from = line, to(sorted_.reserve(line.size()), line.size());
    for (int shift = 0; task_->window.row_end >> shift; shift += 8, std::swap(from, to)) {
      uint32_t starts[257] = {};
      for (const Found& pair : from) ++starts[(pair.row >> shift & 255) + 1];
      std::partial_sum(starts, starts + 256, starts);
      for (const Found& pair : from) to[starts[pair.row >> shift & 255]++] = pair;
    }
    if (from.data() != line.data()) std::ranges::copy(from, line.begin());
  }

  const Call& call_;
  const int64_t k_;
  Harvest* const harvest_;
  Harvest::Writer writer_;
  const Task<T>* task_ = nullptr;
  Matrix counts_{};
  int64_t unnoted_ = 0;
  Buffer<T> scratch_;
  Buffer<int32_t> rows_;
  Buffer<Found> sorted_;
  Shortlist<T> listed_;
  std::vector<Measured<T>> spare_;
};

}  // namespace pairkit
