#include "base/scratch.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <iterator>

namespace pairkit {
namespace {

constexpr int kLeastBits = 14, kMostBits = 22, kSizesPerOctave = 8;

// Blocks are taken by workers and returned by the caller, so there is one shelf. It has no lock for a fork to inherit.
std::atomic<std::byte*> shelf[(kMostBits - kLeastBits) * kSizesPerOctave + 1][64];
std::atomic<size_t> shelved{0}, most_shelved{0};

bool is_kept([[maybe_unused]] size_t bytes) {
#if defined(__SANITIZE_ADDRESS__)
  return false;
#else
  return bytes >= size_t{1} << kLeastBits && bytes <= size_t{1} << kMostBits;
#endif
}

// The least size that holds so many bytes.
int size_for(size_t bytes) {
  const int octave = std::bit_width(bytes) - 1;
  const size_t step = (size_t{1} << octave) / kSizesPerOctave;
  return (octave - kLeastBits - 1) * kSizesPerOctave + int((bytes + step - 1) / step);
}

size_t bytes_of(int size) {
  return (size_t{1} << (kLeastBits + size / kSizesPerOctave)) / kSizesPerOctave *
         (kSizesPerOctave + size % kSizesPerOctave);
}

std::byte* unshelve(int size) {
  for (auto& slot : shelf[size]) {
    std::byte* block = slot.load(std::memory_order_relaxed) ? slot.exchange(nullptr) : nullptr;
    if (block) return shelved -= bytes_of(size), block;
  }
  return nullptr;
}

void clear_shelf() {
  for (int size = 0; size < int(std::size(shelf)); ++size) {
    while (std::byte* block = unshelve(size)) delete[] block;
  }
}

}  // namespace

Scratch take_scratch(size_t bytes) {
  if (!is_kept(bytes)) return Scratch(new std::byte[bytes], {bytes});
  const int size = size_for(bytes);
  std::byte* block = unshelve(size);
  return Scratch(block ? block : new std::byte[bytes_of(size)], {bytes});
}

void ReturnScratch::operator()(std::byte* block) const {
  if (!is_kept(bytes)) return delete[] block;
  const int size = size_for(bytes);
  // Otherwise the sizes of calls long past would fill it for good.
  if ((shelved += bytes_of(size)) > most_shelved) clear_shelf();
  for (auto& slot : shelf[size]) {
    std::byte* vacant = nullptr;
    if (!slot.load(std::memory_order_relaxed) && slot.compare_exchange_strong(vacant, block)) return;
  }
  shelved -= bytes_of(size);
  delete[] block;
}

void keep_scratch_for(int threads) {
  most_shelved.store(size_t(std::max(threads, 4)) << kMostBits, std::memory_order_relaxed);
}

}  // namespace pairkit
