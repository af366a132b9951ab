#include "pairs/search/selection.h"

namespace pairkit {

template <class T>
Selection<T>::Selection(const Operation<T>& call, const Search& search)
    : call_(call),
      k_(search.k),
      harvest_(search.harvest),
      // Both values of both pairs may be off by 64 eps. A product's bounds hold for its rounded values.
      margin_(call.measure_traits.is_product
                  ? 1
                  : T(1 + 320 * std::numeric_limits<T>::epsilon() * call.measure_traits.error_gain)),
      // Values below the measure's floor tie, and squares lose their digits as they underflow.
      floor_(
          std::max(call.measure->key_of(T(2 * call.measure_traits.floor)), call.d() * std::numeric_limits<T>::min())),
      paired_width_(paired_width(call)),
      paired_(call, *call.measure),
      answers_(call, harvest_ ? 0 : k_),
      catches_(call, search) {}

template <class T>
void Selection<T>::begin(Task<T>& task, int64_t first, int count, Offers offers, bool merges) {
  task_ = &task, first_ = first, count_ = count, offers_ = offers, merges_ = merges, measured_before_ = measured_;
  paired_.load_entry(task.entry, {task.window.column_begin, task.window.row_begin});
  harvest_ ? catches_.begin(task) : answers_.begin(task);
  catches_.note(-std::exchange(held_, 0));
  // A copy may be found in place of its row, and so out of order.
  if (offers == Offers::kInOrder && task.filter.has_mixed_rows()) offers_ = Offers::kEstimates;
  filters_ = bool(task.filter), keeps_all_ = harvest_ && k_ >= task.m();
  notes_uppers_ = !keeps_all_ && k_ <= Shortlist<T>::kMostSorted, fullest_ = keeps_all_ ? kBatch : 2 * k_ + kSpare;
  has_ladder_ = !harvest_ && offers != Offers::kBounds && k_ <= Ladder<T>::kMostRungs && task.m() <= kMostNumbered;
  if (has_ladder_) ladder_.reset(count, int(k_));
  if (std::ssize(lists_) < count) lists_.resize(count);
  for (int c = 0; c < count; ++c) lists_[c].clear();
  std::fill_n(gates_, count, kInfinity<T>);
  std::fill_n(gates_ + count, 2 * kStrip<float>, std::numeric_limits<T>::quiet_NaN());

  // A limit of NaN is none.
  const auto carry = [&](int c, T value) { gates_[c] = std::min(gates_[c], widened(call_.measure->key_of(value))); };
  for (int c = 0; c < count && task.limits.data; ++c) {
    const int64_t query = task.query_at(first + c);
    task.limits.read(query, 0, 1, radii_ + c);
    // Its copies may have other limits, but not other radii.
    if (harvest_ || !task.queries->distinct.next_copy(query)) carry(c, radii_[c]);
  }
  if (task.filter.has_labels()) {
    for (int c = 0; c < count + kLanes<float>; ++c) {
      const int64_t label = c < count ? task.filter.query_label(task.query_at(first + c)) : 0;
      labels_[0][c] = int32_t(label), labels_[1][c] = int32_t(label >> 32);
    }
  }
  if (!merges || keeps_all_) return;
  const std::lock_guard lock(task.mutex);
  for (int c = 0; c < count; ++c) {
    if (const auto& best = task.merged[first + c]; std::ssize(best) == k_) carry(c, best.back().value);
  }
}

template <class T>
void Selection<T>::restart() {
  T limits[kMaxSide];
  for (int c = 0; c < count_; ++c) prune(c), limits[c] = limit(c);
  begin(*task_, first_, count_, offers_, merges_);
  for (int c = 0; c < count_; ++c) gates_[c] = std::min(gates_[c], limits[c]);
}

template <class T>
void Selection<T>::spill(int first, unsigned lanes, const typename Ladder<T>::Rung& fallen) {
  for (; lanes; lanes &= lanes - 1) {
    const int lane = std::countr_zero(lanes);
    append(first + lane, {fallen.keys[lane], fallen.keys[lane], fallen.rows[lane]});
  }
}

template <class T>
void Selection<T>::prune(int c) {
  if (keeps_all_) return;
  if (k_ > kLongList) call_.team.advance(0);
  if (k_ > Shortlist<T>::kMostSorted)
    gates_[c] = std::min(gates_[c], gate_behind(lists_[c].select_upper(k_, scratch_)));
  lists_[c].drop_above(limit(c));
}

template <class T>
void Selection<T>::tidy(int c) {
  Shortlist<T>& list = lists_[c];
  if (keeps_all_) return settle(c);
  prune(c);
  // Many of the rows that bounds let through drop out later, so those are worth keeping for a while.
  const bool are_loose = offers_ == Offers::kBounds;
  if (are_loose && std::ssize(list.pending) > 3 * k_ / 2 + 4 * kSpare) measure_likeliest(c);
  if (std::ssize(list.pending) > 3 * k_ / 2 + (are_loose ? 24 * kSpare : kSpare)) settle(c);
  list.full_at = 2 * std::ssize(list.pending);
}

// Their values halve the room that the bounds leave.
template <class T>
void Selection<T>::measure_likeliest(int c) {
  auto& pending = lists_[c].pending;
  const auto likeliest = pending.end() - k_;
  std::ranges::nth_element(pending, likeliest, std::greater{}, &Shortlist<T>::Candidate::lower);
  measure(c, {likeliest, pending.end()});
  pending.erase(likeliest, pending.end());
  lists_[c].drop_above(limit(c));
}

template <class T>
void Selection<T>::settle(int c) {
  Shortlist<T>& list = lists_[c];
  prune(c);
  if (keeps_all_ && harvest_->only_counts()) count_sure(c);
  if (offers_ == Offers::kBounds && std::ssize(list.pending) > 3 * k_ / 2 + 4) measure_likeliest(c);
  measure(c, list.pending);
  list.pending.clear();
}

// Rows that are only counted need no value if their bounds tell.
template <class T>
void Selection<T>::count_sure(int c) {
  const T key = call_.measure->key_of(radii_[c]);
  catches_.note(std::erase_if(lists_[c].pending, [&](const auto& pair) { return widened(pair.upper) < key; }));
  lists_[c].best = std::vector<Measured<T>>();
}

template <class T>
void Selection<T>::measure(int c, std::span<const typename Shortlist<T>::Candidate> candidates) {
  if (candidates.empty()) return;
  Shortlist<T>& list = lists_[c];
  const int64_t query = task_->query_at(first_ + c);
  const int64_t bytes = task_->x2.column_stride == 1 ? call_.d() * item_size(task_->x2.dtype) : 0;
  const int64_t before = std::ssize(list.best);
  const T radius = harvest_ ? radii_[c] : kInfinity<T>;
  for (auto rest = candidates; !rest.empty();) {
    const int count = int(std::min<size_t>(rest.size(), paired_width_));
    // Rows lie anywhere in memory, so the next ones are requested early.
    for (size_t i = count; i < std::min<size_t>(rest.size(), 2 * count) && bytes >= 64; ++i) {
      for (int64_t at = 0; at < std::min<int64_t>(bytes, 4096); at += 64) prefetch(task_->x2.at(rest[i].row, 0), at);
    }
    const T* values = paired_.evaluate(count, [&](int i) { return Pair{query, rest[i].row}; });
    for (int i = 0; i < count; ++i) {
      if (values[i] <= radius) list.best.push_back({values[i], task_->filter.first_copy(query, rest[i].row)});
    }
    rest = rest.subspan(count);
    // No method reports this work.
    if ((measured_ += count) % (paired_width_ << 10) < count) call_.team.advance(0);
  }
  if (keeps_all_) return held_ += std::ssize(list.best) - before, catches_.note(std::ssize(list.best) - before);
  gates_[c] = std::min(gates_[c], gate_behind(call_.measure->key_of(list.keep_best(k_, scratch_, spare_))));
}

template <class T>
Backlog Selection<T>::backlog(int columns, int64_t apart) {
  const int step = std::max(columns / 48, 1);
  int64_t pairs = 0, crowd = 0;
  for (int c = 0; c < columns; c += step) {
    prune(c);
    const auto& pending = lists_[c].pending;
    if (keeps_all_) {
      // Any method measures the rows that are within the radius.
      pairs += std::ranges::count_if(pending, [&](const auto& pair) { return pair.upper > gates_[c]; });
      continue;
    }
    if (pending.empty()) continue;
    const auto& likeliest = *std::ranges::min_element(pending, {}, &Shortlist<T>::Candidate::upper);
    for (const auto& other : pending) {
      const T gap = (other.lower - likeliest.lower) + (other.upper - likeliest.upper);
      crowd += !(std::abs(gap) > (other.upper - other.lower) / 8) && std::abs(other.row - likeliest.row) >= apart;
    }
    pairs += std::ssize(pending);
  }
  const double sampled = double(ceil_div(columns, step));
  return {double(pairs) / sampled + double(measured_ - measured_before_ - held_) / columns, double(crowd) / sampled};
}

// Those whose rungs are all filled, and too far apart for measuring to change their order.
template <class T>
unsigned Selection<T>::clear_lanes(int first) const {
  const auto* rungs = ladder_.rungs(first);
  Bits<V> clear = rungs[k_ - 1].keys < kInfinity<T>;
  for (int j = 1; j < k_ && offers_ != Offers::kInOrder; ++j) clear &= widened(rungs[j - 1].keys) < rungs[j].keys;
  return lane_mask(clear);
}

template <class T>
bool Selection<T>::write_unmeasured(int c, bool is_clear) {
  Shortlist<T>& list = lists_[c];
  if (merges_ || harvest_ || !list.best.empty()) return false;
  if (list.pending.size() > size_t{!has_ladder_}) list.drop_above(limit(c));
  const int64_t query = task_->query_at(first_ + c);
  if (!has_ladder_) {
    if (k_ > 1 || list.pending.size() != 1 || !(list.pending[0].upper < kInfinity<T>)) return false;
    return answers_.write(query, [&](int64_t) { return task_->filter.first_copy(query, list.pending[0].row); }), true;
  }
  if (!is_clear || !list.pending.empty()) return false;
  const auto row = [rungs = ladder_.rungs(c), lane = c % kLanes<T>](int64_t j) -> int64_t {
    return rungs[j].rows[lane];
  };
  const Distinct& distinct = task_->rows->distinct;
  for (int j = 0; j < k_ && distinct.is_thinned(); ++j) {
    if (distinct.next_copy(row(j))) return false;
  }
  return answers_.write(query, row), true;
}

template <class T>
void Selection<T>::end() {
  unsigned clear = 0;
  for (int c = 0; c < count_; ++c) {
    const int lane = c % kLanes<T>;
    if (has_ladder_ && lane == 0) clear = clear_lanes(c);
    if (gates_[c] != gates_[c] || write_unmeasured(c, clear >> lane & 1)) continue;
    Shortlist<T>& list = lists_[c];
    for (int j = 0; j < k_ && has_ladder_; ++j) {
      const auto& rung = ladder_.rungs(c)[j];
      if (rung.rows[lane] >= 0) list.pending.push_back({rung.keys[lane], rung.keys[lane], rung.rows[lane]});
    }
    settle(c);
    if (!merges_) write(task_->query_at(first_ + c), list);
  }
  if (merges_) merge();
  held_ = 0;
}

template <class T>
void Selection<T>::write(int64_t query, Shortlist<T>& found) {
  if (!harvest_) return answers_.write_measured(query, found.best);
  if (keeps_all_) catches_.note(-std::ssize(found.best));
  catches_.write(query, found);
  // Or a panel's long lists would all be there twice.
  if (std::ssize(found.best) > kLongList) found.best = std::vector<Measured<T>>();
}

// The order is total, so it does not matter which span comes first.
template <class T>
void Selection<T>::merge() {
  const std::lock_guard lock(task_->mutex);
  for (int c = 0; c < count_; ++c) {
    auto &best = task_->merged[first_ + c], &found = lists_[c].best;
    const auto middle = best.insert(best.end(), found.begin(), found.end());
    if (keeps_all_) continue;
    std::inplace_merge(best.begin(), middle, best.end());
    best.resize(std::min<int64_t>(std::ssize(best), k_));
  }
}

template <class T>
void Selection<T>::write_merged(Task<T>& task, int64_t first, int64_t end) {
  begin(task, 0, 0, offers_, false);
  Shortlist<T> found;
  for (int64_t place = first; place < end; ++place) {
    found.best = std::exchange(task.merged[place], {});
    write(task.query_at(place), found);
  }
}

template class Selection<float>;
template class Selection<double>;

}  // namespace pairkit
