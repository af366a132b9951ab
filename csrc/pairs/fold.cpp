#include "pairs/fold.h"

#include <atomic>

#include "pairs/call.h"
#include "pairs/tile.h"

namespace pairkit {
namespace {

// A block and its mirror image stay in L2, and the lines of both are long enough to prefetch.
constexpr int kFoldSide = 128;

template <class T>
void fold_band(const Matrix& square, const Matrix& flat, int64_t n, int64_t top, bool mirror, T* scratch) {
  T *below = scratch, *turned = below + kFoldSide * kFoldSide, *line = turned + kFoldSide * kFoldSide;
  const int rows = int(std::min<int64_t>(kFoldSide, n - top));
  for (int64_t left = top; left < n; left += kFoldSide) {
    const int columns = int(std::min<int64_t>(kFoldSide, n - left));
    if (mirror) {
      for (int c = 0; c < columns; ++c) square.read(left + c, top, rows, below + c * kFoldSide);
      transpose_block<T>(below, kFoldSide, columns, rows, turned, kFoldSide);
    }
    for (int r = 0; r < rows; ++r) {
      const int64_t i = top + r, skipped = left == top ? r + 1 : 0;
      square.read(i, left, columns, line);
      if (mirror) map_planes(kFoldSide, line, [](Vec<T> a, Vec<T> b) { return a + b; }, line, turned + r * kFoldSide);
      flat.write(0, i * (2 * n - i - 1) / 2 + left + skipped - i - 1, columns - skipped, line + skipped);
    }
  }
}

}  // namespace

template <class T>
void fold(const Array& square, const Array& flat, bool mirror, Team& team) {
  require(square.dims >= 2 && square.elements() > 0, "the matrix is empty");
  const int64_t n = square.size(-1), bands = ceil_div(n, kFoldSide);
  Call::expect(square, n, n);
  Call::expect(flat, 1, n * (n - 1) / 2);
  Batch batch;
  batch.include(square), batch.include(flat);
  require(!batch.shares(flat), "the result has the wrong batch shape");
  std::atomic<int64_t> taken{0};
  team.run(team.threads(), [&](int) {
    Buffer<T> scratch;
    scratch.zeroed((2 * kFoldSide + 1) * kFoldSide);
    // Small matrices are taken many at a time.
    const int64_t lot = ceil_div(kFoldSide * kFoldSide, n * n), count = batch.entries() * bands;
    for (int64_t first; (first = taken.fetch_add(lot)) < count; team.advance(0)) {
      for (int64_t band = first; band < std::min(first + lot, count); ++band) {
        const int64_t entry = band / bands;
        fold_band(batch.matrix(square, entry), batch.matrix(flat, entry), n, band % bands * kFoldSide, mirror,
                  scratch.data());
      }
    }
  });
}

template void fold<float>(const Array&, const Array&, bool, Team&);
template void fold<double>(const Array&, const Array&, bool, Team&);

}  // namespace pairkit
