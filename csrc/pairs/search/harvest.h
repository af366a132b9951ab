// What a radius search has found. Its size is known only at the end, so each query's line waits here until then.
#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "base/buffer.h"
#include "base/team.h"
#include "pairs/ahead.h"

namespace pairkit {

class Harvest {
 public:
  struct TooMany {};
  template <class T>
  struct __attribute__((packed, aligned(4))) Found {
    uint32_t row;
    T value;
  };

  // If it `may_count`, it keeps no more lines once they promise to pass `most` pairs, and only finds out if they do.
  Harvest(int64_t most, bool may_count) : most_(most), may_count_(may_count) {}

  void open(int64_t queries, int value_bytes, bool sorts);
  bool sorts() const { return sorts_; }
  bool only_counts() const { return only_counts_.load(std::memory_order_relaxed); }

  // Adds to the pairs that are held or counted, and throws TooMany.
  void note(int64_t pairs, const Team& team);

  // One shard's way of adding lines.
  class Writer {
   public:
    explicit Writer(Harvest* harvest) : harvest_(harvest) {}

    // Room for a query's line. Queries are counted across the batch.
    template <class T>
    Found<T>* open(int64_t query, int64_t room) {
      const int64_t bytes = room * int64_t{sizeof(Found<T>)};
      if (bytes > left_) take_block(bytes);
      left_ -= bytes;
      for (int64_t byte = 0; byte < std::min(bytes, kAhead); byte += 64) prefetch(next_, kAhead + byte);
      return reinterpret_cast<Found<T>*>(harvest_->lines_[query] = std::exchange(next_, next_ + bytes));
    }

   private:
    static constexpr int64_t kAhead = 2048;

    void take_block(int64_t bytes);

    Harvest* harvest_;
    std::byte* next_ = nullptr;
    int64_t left_ = 0, block_bytes_ = 1 << 12;
  };

  // Joins the lines, given how long each is.
  void join(const int64_t* counts, int64_t* rows, char* values, Team& team) const;

 private:
  const int64_t most_;
  const bool may_count_;
  bool sorts_ = false;
  int value_bytes_ = 0;
  std::atomic<int64_t> pairs_{0};
  std::atomic<bool> only_counts_{false};
  std::vector<std::byte*> lines_;
  std::mutex mutex_;
  std::vector<Buffer<std::byte>> blocks_;
};

}  // namespace pairkit
