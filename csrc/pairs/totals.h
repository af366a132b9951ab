// An output that many tiles add to, such as a gradient. Each shard keeps its own compensated copy, and the
// copies are merged in a fixed order, so the bits do not depend on timing.
#pragma once

#include <vector>

#include "base/buffer.h"
#include "base/team.h"
#include "pairs/call.h"

namespace pairkit {

// Calls work(first, count) over a range, which may span gigabytes, and lets a team see Ctrl-C in between.
template <class Work>
void in_pieces(int64_t size, Team* team, Work work) {
  constexpr int64_t kPiece = 1 << 20;
  for (int64_t first = 0; first < size; first += kPiece) {
    if (team && first > 0) team->advance(0);
    work(first, std::min(kPiece, size - first));
  }
}

template <class T>
class CompensatedArray {
 public:
  void reset(int64_t size, Team* team = nullptr) {
    const int64_t padded = size + kLanes<T>;
    sums_ = buffer_.reserve(2 * padded);
    carries_ = sums_ + padded;
    in_pieces(2 * padded, team,
              [&](int64_t first, int64_t count) { std::memset(sums_ + first, 0, count * sizeof(T)); });
  }
  void drop() { sums_ = nullptr; }
  // Null before reset() and after drop().
  T* sums() const { return sums_; }

  void add(int64_t first, const T* terms, int64_t count) {
    const auto step = [sums = sums_ + first, carries = carries_ + first](int64_t i, Vec<T> term) {
      Vec<T> sum = load(sums + i), carry = load(carries + i);
      add_compensated(sum, carry, term);
      store(sums + i, sum);
      store(carries + i, carry);
    };
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) step(i, load(terms + i));
    if (i < count) step(i, load_first(terms + i, int(count - i)));
  }

 private:
  Buffer<T> buffer_;
  T *sums_ = nullptr, *carries_ = nullptr;
};

template <class T>
class Totals {
 public:
  // `once` promises that, within a batch entry, every element is added to exactly once.
  void open(const Array& out, const Batch& batch, Team& team, int shards, bool once) {
    if (!out) return;
    team_ = &team;
    out_ = &out;
    batch_ = &batch;
    shared_ = batch.shares(out);
    size_ = shared_ ? out.elements() : out.size(-2) * out.size(-1);
    if (shared_ || !once) copies_.resize(shards);
  }

  explicit operator bool() const { return out_; }
  // Whether the result depends on which shard does which tile.
  bool is_ordered() const { return !copies_.empty(); }

  // Adds to the entry's elements from `first` on, counted row by row.
  void add(int shard, int64_t entry, int64_t first, const T* terms, int64_t count) {
    if (copies_.empty()) return write(batch_->offset(*out_, entry) + first, terms, count);
    CompensatedArray<T>& copy = copies_[shard];
    if (!copy.sums()) copy.reset(size_, team_);
    copy.add(shared_ ? batch_->offset(*out_, entry) + first : first, terms, count);
  }

  // Called once shards [begin, end), and no others, have finished the entry.
  void close_entry(int64_t entry, int begin, int end) {
    if (is_ordered() && !shared_) merge(batch_->offset(*out_, entry), begin, end);
  }
  void close() {
    if (is_ordered() && shared_) merge(0, 0, int(copies_.size()));
  }

 private:
  void write(int64_t first, const T* values, int64_t count) {
    Matrix{out_->data, out_->dtype, 0, 1}.write(0, first, count, values);
  }

  void merge(int64_t first, int begin, int end) {
    CompensatedArray<T>& total = copies_[begin];
    if (!total.sums()) total.reset(size_, team_);
    in_pieces(size_, team_, [&](int64_t at, int64_t count) {
      for (int shard = begin + 1; shard < end; ++shard) {
        if (copies_[shard].sums()) total.add(at, copies_[shard].sums() + at, count);
      }
      write(first + at, total.sums() + at, count);
    });
    for (int shard = begin; shard < end; ++shard) copies_[shard].drop();
  }

  const Array* out_ = nullptr;
  const Batch* batch_ = nullptr;
  Team* team_ = nullptr;
  bool shared_ = false;
  int64_t size_ = 0;
  std::vector<CompensatedArray<T>> copies_;
};

}  // namespace pairkit
