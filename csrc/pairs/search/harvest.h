// What a radius search has found. Its size is known only at the end, so each query's line waits here until then.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/team.h"
#include "pairs/search/shortlist.h"

namespace pairkit {

class Harvest {
 public:
  struct TooMany {};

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

    // The rows are counted from `first_row`. Returns how many there are, as `left_out` may be among them.
    template <class T>
    int64_t write(int64_t query, std::span<const Measured<T>> found, int64_t first_row, int64_t left_out) {
      const int64_t room = std::ssize(found);
      if (room == 0) return 0;
      const int64_t bytes = round_up(room * int64_t{sizeof(T) + sizeof(uint32_t)}, sizeof(T));
      if (bytes > left_) take_block(bytes);
      // The values run down from the middle and the rows up, so that neither needs the count.
      std::byte* middle = harvest_->lines_[query] = next_ + room * sizeof(T);
      next_ += bytes, left_ -= bytes;
      int64_t count = 0;
      for (const auto [value, row] : found) {
        reinterpret_cast<T*>(middle)[-1 - count] = value;
        reinterpret_cast<uint32_t*>(middle)[count] = uint32_t(first_row + row);
        count += row != left_out;
      }
      return count;
    }

   private:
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
