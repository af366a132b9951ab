#include "pairs/products.h"

namespace pairkit {
namespace {

// In chains as short as the products', however few the lanes.
template <class T>
T sum_line(const T* line, int count) {
  constexpr int kStep = 2 * kLanes<T>;
  Vec<T> total{};
  for (int first = 0; first < count; first += kOuterChain * kStep) {
    Vec<T> even{}, odd{};
    for (int j = first, end = std::min(count, first + kOuterChain * kStep); j < end; j += kStep)
      even += load_features(line, j, count), odd += load_features(line, j + kLanes<T>, count);
    total += even + odd;
  }
  return sum_lanes(total);
}

}  // namespace

template <class T>
void Products<T>::begin_tile(const Tile<T>& tile, Place at) {
  if (count_ + tile.rows > height_ || first_row_ + count_ != tile.first_row) flush();
  if (count_ > 0) return;
  at_ = at, d_ = tile.d, first_row_ = tile.first_row, first_column_ = tile.first_column;
  width_ = tile.columns, is_triangle_ = tile.triangle;
}

template <class T>
void Products<T>::take(const Tile<T>& tile, const Centred<T>& centred, std::vector<Position>& doubtful, const T* pull) {
  const int rows = tile.rows;
  const int64_t d = d_, stride = round_up(d, kBlock);
  x_.reserve(columns_ ? height_ : kBand, d), y_ = &centred.blocks();
  for (int64_t k = 0; k < d; k += kBlock) {
    const T* from = centred.row(0, k);
    T* to = x_.at(count_, k);
    for (int r = 0; r < rows; ++r) {
      PK_UNROLL
      for (int v = 0; v < kBlock; v += kLanes<T>) store(to + r * kBlock + v, load(from + r * kStride + v));
    }
  }
  next_tile_ = &tile.ahead;
  if (rows_) {
    tile.ahead.pace(ceil_div(d, kBlock) * ceil_div(rows, kCount));
    const T* repairs[kBand] = {};
    total_by(&Position::r, tile, doubtful, pull, [&](int r, auto total) {
      T* line = repairs_.reserve(kBand * stride) + r * stride;
      total(T(2), line), repairs[r] = line;
    });
    add_band({weights_.data(), x_, *y_, count_, rows, width_, is_triangle_ ? tile.diagonal(0) : -kBand, width_}, *rows_,
             tile.first_row, repairs);
  }
  if (!columns_) return;
  std::ranges::sort(doubtful, {}, [](Position at) { return at.c * kMaxSide + at.r; });
  total_by(&Position::c, tile, doubtful, pull, [&](int c, auto total) {
    total(T(-2), repairs_.reserve(stride));
    columns_->add(at_, (first_column_ + c) * d, repairs_.data(), d);
  });
  transpose_block<T>(weights_.data(), kStride, rows, width_, gathered_.reserve(width_ * kStride) + count_, kStride);
  count_ += rows;
}

template <class T>
void Products<T>::flush() {
  for (int c = 0; c < width_ && count_ > 0; c += kBand) {
    const int64_t zeros_from = is_triangle_ ? first_column_ + c + 1 - first_row_ : count_;
    add_band({gathered_.data() + c * kStride, *y_, x_, c, std::min(kBand, width_ - c), count_, -kBand, zeros_from},
             *columns_, first_column_ + c, nullptr);
  }
  count_ = 0;
}

// Calls take(point, total) for each run of pairs that share that point. total(gain, to) then stores the sum of their
// shares, from their differences. So a point's sum grows by one addition however many they are.
template <class T>
template <class Take>
void Products<T>::total_by(int Position::* point, const Tile<T>& tile, const std::vector<Position>& pairs,
                           const T* pull, Take take) {
  using V = Vec<T>;
  const int64_t d = d_, ld = tile.ld;
  for (auto run = pairs.begin(), end = run; run != pairs.end(); run = end) {
    end = std::find_if(run, pairs.end(), [&](Position at) { return at.*point != (*run).*point; });
    take((*run).*point, [&](T gain, T* to) {
      const auto step = [&](int64_t k, auto read) __attribute__((always_inline)) {
        V total[kVectors] = {}, carry[kVectors] = {};
        for (auto at = run; at != end; ++at) {
          PK_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const int64_t feature = k + v * kLanes<T>;
            const V share = pull[at->r * ld + at->c] * (read(tile.x[at->r], feature) - read(tile.y[at->c], feature));
            at == run ? void(total[v] = share) : add_compensated(total[v], carry[v], share);
          }
        }
        PK_UNROLL
        for (int v = 0; v < kVectors; ++v) store(to + k + v * kLanes<T>, total[v] * gain);
      };
      int64_t k = 0;
      for (; k + kBlock <= d; k += kBlock) step(k, [](const T* from, int64_t at) { return load(from + at); });
      if (k < d) step(k, [&](const T* from, int64_t at) { return load_features(from, at, d); });
    });
  }
}

// `repairs` may have a line for each point, to add too.
template <class T>
void Products<T>::add_band(const Band& band, Totals<T>& totals, int64_t first_point, const T* const* repairs) {
  // Smaller totals are in the cache already.
  const bool announces = totals.out.elements() >= Ahead::kWorthwhile;
  T weight_sums[kBand], *sums = sums_.reserve(kBand * kChunk);
  for (int i = 0; i < band.count; ++i) weight_sums[i] = sum_line(band.weights + i * kStride, band.depth);
  for (int64_t feature = 0, d = d_; feature < d; feature += kChunk) {
    const int64_t features = std::min<int64_t>(kChunk, d - feature), first = first_point * d + feature;
    ahead_.clear();
    for (int i = 0; i < band.count && announces; ++i) totals.announce(at_, first + i * d, features, ahead_);
    ahead_.pace(ceil_div(features, kBlock) * ceil_div(band.count, kCount));
    for (int64_t k = 0; k < features; k += kBlock) multiply(band, weight_sums, feature + k, sums + k);
    for (int i = 0; i < band.count; ++i) {
      T* line = sums + i * kChunk;
      if (repairs && repairs[i])
        map_planes(int(features), line, [](Vec<T> a, Vec<T> b) { return a + b; }, line, repairs[i] + feature);
      totals.add(at_, first + i * d, line, features);
    }
  }
}

// One block of the band's gradients, in lines of kChunk. The other side's block stays in L1, and the weights in L2.
template <class T>
__attribute__((noinline)) void Products<T>::multiply(const Band& band, const T* weight_sums, int64_t feature, T* to) {
  for_groups<kCount>(0, band.count, [&]<int Count>(int first) __attribute__((always_inline)) {
    const int64_t end = std::clamp<int64_t>(first + Count - 1 + band.zeros_from, 0, band.depth);
    const int64_t begin = std::clamp<int64_t>(first + band.zeros_before, 0, end);
    const T* own = band.own.at(band.first_own + first, feature);
    PK_UNROLL
    for (int i = 0; i < Count * kBlock; i += 64 / sizeof(T)) prefetch(own, i * sizeof(T));
    ahead_.step(), next_tile_->step();
    Vec<T> sums[Count][kVectors];
    sum_outer_products(band.weights + first * kStride + begin, band.other.at(begin, feature), end - begin, sums);
    PK_UNROLL
    for (int i = 0; i < Count; ++i) {
      PK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> half = mul_add(splat(weight_sums[first + i]), load(own + i * kBlock + v * kLanes<T>), -sums[i][v]);
        store(to + (first + i) * kChunk + v * kLanes<T>, half + half);
      }
    }
  });
}

template class Products<float>;
template class Products<double>;

}  // namespace pairkit
