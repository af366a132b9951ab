#include "pairs/search/harvest.h"

#include <numeric>

#include "base/pages.h"
#include "pairs/search/crew.h"

namespace pairkit {
namespace {

// Fewer pairs than this say little about the rest, and take little memory.
constexpr int64_t kTellingPairs = 1 << 22;
constexpr int64_t kLargestBlock = 1 << 22, kLinesAhead = 8;

template <class T>
void copy_line(const std::byte* line, int64_t count, int64_t* rows, T* values) {
  const auto* found = reinterpret_cast<const Harvest::Found<T>*>(line);
  for (int64_t i = 0; i < count; ++i) rows[i] = found[i].row, values[i] = found[i].value;
}

}  // namespace

void Harvest::open(int64_t queries, int value_bytes, bool sorts) {
  lines_.assign(queries, nullptr);
  value_bytes_ = value_bytes, sorts_ = sorts;
}

void Harvest::note(int64_t pairs, const Team& team) {
  const int64_t total = pairs_ += pairs;
  // On the way, a query may hold itself too.
  if (total > most_ + std::ssize(lines_)) throw TooMany{};
  if (may_count_ && total > std::min(kTellingPairs, most_ / 16) && double(total) > team.share_done() * double(most_))
    only_counts_ = true;
}

void Harvest::Writer::take_block(int64_t bytes) {
  // The scratch has its alignment to pay for, and keeps blocks of a power of two.
  left_ = std::max(bytes, (block_bytes_ = std::min(4 * block_bytes_, kLargestBlock)) - 64);
  Buffer<std::byte> block;
  next_ = block.reserve(left_);
  ask_for_huge_pages(reinterpret_cast<uintptr_t>(next_), left_ + 64);
  const std::lock_guard lock(harvest_->mutex_);
  harvest_->blocks_.push_back(std::move(block));
}

void Harvest::join(const int64_t* counts, int64_t* rows, char* values, Team& team) const {
  const int64_t queries = std::ssize(lines_), piece = ceil_div(queries, 16 * team.threads());
  std::vector<int64_t> starts{0};
  for (int64_t begin = 0; begin < queries; begin += piece) {
    starts.push_back(std::accumulate(counts + begin, counts + std::min(begin + piece, queries), starts.back()));
  }
  Crew{team, team.threads()}.for_work(double(starts.back())).share(queries, piece, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin, at = starts[begin / piece]; query < end; at += counts[query++]) {
      // The lines lie in the order in which they were found.
      for (int64_t byte = 0;
           query + kLinesAhead < end && byte < std::min<int64_t>(8 * counts[query + kLinesAhead], 512); byte += 64)
        prefetch(reinterpret_cast<const char*>(lines_[query + kLinesAhead]), byte);
      value_bytes_ == 4 ? copy_line(lines_[query], counts[query], rows + at, reinterpret_cast<float*>(values) + at)
                        : copy_line(lines_[query], counts[query], rows + at, reinterpret_cast<double*>(values) + at);
    }
  });
}

}  // namespace pairkit
