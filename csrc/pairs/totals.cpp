#include "pairs/totals.h"

#include "base/pages.h"
#include "pairs/plan.h"

namespace pairkit {

template <class T>
void Totals<T>::open(const Call& call, const Plan& plan, Keeping keeping) {
  call_ = &call, keeping_ = keeping, shards_ = plan.shards;
  whole_ = plan.keeps_whole(*this), private_ = plan.by_entry && !whole_;
  size_ = plan.summed_at_once(*this);
  if (keeping == Keeping::kCopied) copies_ = std::vector<Copy>(shards_);
  if (keeping != Keeping::kOwned) return;
  beside_ = std::vector<Buffer<T>>(private_ ? shards_ : 1);
  const int64_t bytes = size_ * InPlaceArray<T>::beside_bytes(out.dtype);
  for (Buffer<T>& buffer : beside_)
    ask_for_huge_pages(reinterpret_cast<uintptr_t>(buffer.reserve(ceil_div(bytes, sizeof(T)))), bytes);
}

template <class T>
void Totals<T>::begin(Place at) {
  if (keeping_ == Keeping::kCopied) copies_[at.shard].drop();
  if (keeping_ == Keeping::kOwned)
    for_own_part(at.shard, [&](int64_t first, int64_t count) { owned(at).clear(first, count); });
}

template <class T>
void Totals<T>::add(Place at, int64_t first, const T* terms, int64_t count) {
  if (keeping_ == Keeping::kWritten) return entry_of_output(at.entry).write(0, first, count, terms);
  if (whole_) first += call_->batch.offset(out, std::exchange(at.entry, 0));
  if (keeping_ == Keeping::kOwned) return owned(at).add(first, terms, count);
  Copy& copy = copies_[at.shard];
  if (!copy.sums()) copy.reset(size_);
  copy.add(first, terms, count);
}

template <class T>
void Totals<T>::announce(Place at, int64_t first, int64_t count, Ahead& ahead) const {
  if (keeping_ == Keeping::kWritten)
    return ahead.add(entry_of_output(at.entry).at(0, first), count * item_size(out.dtype));
  if (whole_) first += call_->batch.offset(out, std::exchange(at.entry, 0));
  if (keeping_ == Keeping::kOwned) return owned(at).announce(first, count, ahead);
  if (copies_[at.shard].sums()) copies_[at.shard].announce(first, count, ahead);
}

template <class T>
void Totals<T>::end(Place at) {
  if (keeping_ == Keeping::kCopied) merge(at);
  if (keeping_ != Keeping::kOwned || !owned(at).converts()) return;
  for_own_part(at.shard, [&](int64_t first, int64_t count) { owned(at).finish(first, count); });
}

// As one line.
template <class T>
PK_INLINE Matrix Totals<T>::entry_of_output(int64_t entry) const {
  return {entry ? out.data + call_->batch.offset(out, entry) * item_size(out.dtype) : out.data, out.dtype, 0, 1};
}

template <class T>
PK_INLINE InPlaceArray<T> Totals<T>::owned(Place at) const {
  return {entry_of_output(at.entry), beside_[private_ ? at.shard : 0].data()};
}

template <class T>
void Totals<T>::merge(Place at) {
  Copy *total = copies_.data() + (private_ ? at.shard : 0), *end = total + (private_ ? 1 : shards_);
  while (total != end && !total->sums()) ++total;
  const Matrix to = entry_of_output(at.entry);
  for_own_part(at.shard, [&](int64_t first, int64_t count) {
    if (total == end) return void(std::memset(to.at(0, first), 0, count * item_size(to.dtype)));
    for (const Copy* copy = total + 1; copy != end; ++copy) {
      if (copy->sums()) total->add(first, copy->sums() + first, count);
    }
    to.write(0, first, count, total->sums() + first);
  });
}

// Calls work(first, count) over a shard's part of the elements, which may span gigabytes, and lets Ctrl-C in between.
template <class T>
template <class Work>
void Totals<T>::for_own_part(int shard, Work work) const {
  // Parts are whole vectors, so that they do not touch each other.
  constexpr int64_t kGrain = 1 << 10, kPiece = 1 << 16;
  const int64_t part = private_ ? size_ : round_up(ceil_div(size_, shards_), kGrain);
  const int64_t begin = private_ ? 0 : part * shard, end = std::min(begin + part, size_);
  for (int64_t first = begin; first < end; first += kPiece) {
    if (first > begin) call_->team.advance(0);
    work(first, std::min(kPiece, end - first));
  }
}

template class Totals<float>;
template class Totals<double>;

}  // namespace pairkit
