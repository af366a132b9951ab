#include "pairs/search/distinct.h"

namespace pairkit {
namespace {

PK_INLINE uint64_t scrambled(uint64_t bits) {
  bits *= 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return bits ^ bits >> 32;
}

// A row's values as words of 8 bytes, with 0 for -0: a product with a mask leaves both.
class RowWords {
 public:
  RowWords(const Distinct::Rows& rows, int64_t d)
      : matrix_(rows.points),
        labels_(rows.labels),
        size_(item_size(matrix_.dtype)),
        bytes_(d * size_),
        signs_(size_ == 1 || matrix_.dtype == Dtype::kInt64 ? 0
               : size_ == 2                                 ? 0x8000'8000'8000'8000
               : size_ == 4                                 ? 0x8000'0000'8000'0000
                                                            : 1ull << 63) {}

  PK_INLINE uint32_t hash(int64_t row) const {
    constexpr uint64_t kSalt = 0xa0761d6478bd642f;
    const char* first = matrix_.at(row, 0);
    uint64_t total = 0;
    int64_t at = 0;
    if (matrix_.column_stride == 1 && bytes_ >= 2 * kVectorBytes) {
      Vec<uint64_t> totals{}, salts = (lane_numbers<Vec<uint64_t>>() + 1) * kSalt;
      for (; at + kVectorBytes <= bytes_; at += kVectorBytes, salts += kLanes<uint64_t> * kSalt) {
        prefetch(first + at, kAhead);
        const Vec<uint64_t> salted = unsigned_zeros(Vec<uint64_t>(load(first + at))) + salts;
        totals += multiply_low_halves(salted, salted >> 32);
      }
      total = sum_lanes(totals);
    }
    for (; at < bytes_; at += 8) total = std::rotl(total, 23) + (word(first, at) ^ kSalt) * 0x9e3779b97f4a7c15;
    total += label(row) * kSalt;
    return uint32_t(scrambled(total ^ total >> 29));
  }

  PK_INLINE bool are_equal(int64_t a, int64_t b) const {
    if (label(a) != label(b)) return false;
    const char *x = matrix_.at(a, 0), *y = matrix_.at(b, 0);
    if (matrix_.column_stride == 1 && bytes_ > 16 && std::memcmp(x, y, bytes_) == 0) return true;
    for (int64_t at = 0; at < bytes_; at += 8) {
      if (word(x, at) != word(y, at)) return false;
    }
    return true;
  }

 private:
  PK_INLINE uint64_t label(int64_t row) const { return labels_.data ? *labels_.row<uint64_t>(row) : 0; }

  PK_INLINE uint64_t word(const char* row, int64_t at) const {
    uint64_t bits = 0;
    if (matrix_.column_stride == 1 && bytes_ >= 8) {
      // The last overlaps the one before.
      std::memcpy(&bits, row + std::min(at, bytes_ - 8), sizeof bits);
    } else {
      for (int64_t i = at, end = std::min(at + 8, bytes_); i < end; ++i) {
        bits |= uint64_t{uint8_t(row[(i & -size_) * matrix_.column_stride + (i & (size_ - 1))])} << 8 * (i - at);
      }
    }
    return unsigned_zeros(bits);
  }

  // Any magnitude but 0 carries into its sign's place.
  template <class Words>
  PK_INLINE Words unsigned_zeros(Words bits) const {
    return bits & (~signs_ | ((bits & ~signs_) + ~signs_));
  }

  static constexpr int64_t kAhead = 4096;

  const Matrix matrix_, labels_;
  const int64_t size_, bytes_;
  const uint64_t signs_;
};

}  // namespace

void Distinct::reset(int64_t count, int64_t d, const Matrix& mask) {
  count_ = size_ = count, d_ = d, firsts_.clear(), next_.clear(), unmasked_.clear();
  if (mask.data) {
    size_ = 0;
    for (int64_t row = 0; row < count; ++row) size_ += *mask.row<uint8_t>(row) != 0;
  }
  unmasked_count_ = size_;
  if (size_ == count) return;
  firsts_.resize(size_);
  for (int64_t row = 0, place = 0; place < size_; ++row)
    firsts_[place] = uint32_t(row), place += *mask.row<uint8_t>(row) != 0;
}

bool Distinct::has_copies(const Rows& rows, double copies) const {
  if (size_ > kMostNumbered || copies >= size_) return false;
  // Such a sample holds about 8 equal pairs. At even steps it would miss rows that repeat in a cycle.
  const int64_t count = int64_t(4 * std::sqrt(size_ / copies));
  const RowWords words(rows, d_);
  std::vector<uint64_t> sample(count);
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t row = (*this)[scrambled(i + 1) % size_];
    sample[i] = uint64_t{words.hash(row)} << 32 | row;
  }
  std::sort(sample.begin(), sample.end());
  int64_t pairs = 0;
  for (int64_t i = 1, run = 0; i < count; ++i) {
    if (sample[i] != sample[i - 1]) pairs += run = sample[i] >> 32 == sample[i - 1] >> 32 ? run + 1 : 0;
  }
  return pairs >= 4;
}

void Distinct::trim(const Rows& rows, int64_t k, const Crew& all) {
  const Crew crew = all.for_work(double(size_) * (5 + d_ / 4));
  const RowWords words(rows, d_);
  const int64_t piece = std::min(ceil_div(size_, crew.shards), std::max<int64_t>((1 << 26) / d_, 1 << 10));
  std::vector<int64_t> kept(ceil_div(size_, piece));
  unmasked_ = std::exchange(firsts_, std::vector<uint32_t>(size_));
  crew.share(size_, piece, [&](int64_t begin, int64_t end) {
    struct Seen {
      uint32_t hash, row, copies;
    } table[2048] = {};
    int64_t count = 0;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = unmasked(i);
      const uint32_t hash = words.hash(row);
      Seen& seen = table[hash % std::size(table)];
      const bool is_copy = seen.hash == hash && seen.copies > 0 && words.are_equal(seen.row, row);
      if (is_copy && ++seen.copies > k) continue;
      if (!is_copy && seen.copies < 2) seen = {hash, uint32_t(row), 1};
      firsts_[begin + count++] = uint32_t(row);
    }
    kept[begin / piece] = count;
  });
  size_ = 0;
  for (size_t i = 0; i < kept.size(); size_ += kept[i++]) {
    std::memmove(firsts_.data() + size_, firsts_.data() + i * piece, kept[i] * sizeof(uint32_t));
  }
}

void Distinct::thin(const Rows& rows, const Crew& all) {
  const int64_t count = size_;
  const Crew crew = all.for_work(double(count) * (10 + d_ / 2));
  const RowWords words(rows, d_);
  std::vector<uint32_t> hashes(count), next(count_);
  unmasked_ = std::move(firsts_);
  std::vector<uint8_t> is_copy(count);
  crew.share(count, ceil_div(1 << 18, d_ + 16), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) hashes[i] = words.hash(unmasked(i));
  });
  // Each part has a range of hashes, and a table of its own with the earliest copy so far.
  crew.share(crew.shards, 1, [&](int64_t part, int64_t) {
    const auto is_own = [&](uint32_t hash) { return int64_t(uint64_t{hash} * crew.shards >> 32) == part; };
    const size_t mask = std::bit_ceil(size_t(std::ranges::count_if(hashes, is_own)) * 3 / 2 + 1) - 1;
    constexpr uint32_t kFree = -1;
    std::vector<uint32_t> table(mask + 1, kFree);
    for (int64_t i = count - 1; i >= 0; --i) {
      if (i % 4096 == 4095) crew.team.advance(0);
      if (!is_own(hashes[i])) continue;
      const auto equals = [&](int64_t later) {
        return hashes[later] == hashes[i] && words.are_equal(unmasked(later), unmasked(i));
      };
      size_t slot = hashes[i] & mask;
      while (table[slot] != kFree && !equals(table[slot])) slot = (slot + 1) & mask;
      if (table[slot] != kFree) next[unmasked(i)] = uint32_t(unmasked(table[slot])), is_copy[table[slot]] = true;
      table[slot] = uint32_t(i);
    }
  });
  size_ = 0;
  for (int64_t i = 0; i < count; ++i) hashes[size_] = uint32_t(unmasked(i)), size_ += !is_copy[i];
  firsts_.assign(hashes.begin(), hashes.begin() + size_);
  next_ = std::move(next);
}

}  // namespace pairkit
