// One triangle of a symmetric matrix, stored flat. A storage scheme says where a row's pairs (i, j >= i) lie.
#include "pairs/sink.h"

namespace pairkit {
namespace {

struct Run {
  int64_t first, stride;
};

// SciPy's order: (0, 1), (0, 2), ..., (n - 2, n - 1).
struct Condensed {
  static constexpr int diagonal = 0;
  static void expect(const Call& call) { call.expect_result(1, call.n() * (call.n() - 1) / 2); }
  static Run locate(int64_t n, int64_t i, int64_t j) { return {i * (2 * n - i - 1) / 2 + j - i - 1, 1}; }
};

// LAPACK's rectangular full packed layout, with TRANSR = 'N' and UPLO = 'L'.
struct FullPacked {
  static constexpr int diagonal = 1;
  static void expect(const Call& call) { call.expect_result(1, call.n() * (call.n() + 1) / 2); }
  static Run locate(int64_t n, int64_t i, int64_t j) {
    const int64_t odd = n % 2, half = (n + 1) / 2, height = n + 1 - odd;
    if (i < half) return {i * height + j + 1 - odd, 1};
    return {(j - half + odd) * height + i - half, height};
  }
};

template <class T, class Scheme>
class Triangular : public Sink<T> {
 public:
  static SinkTraits describe(const Call& call) {
    require(call.symmetric(), "a triangle takes one set of points");
    Scheme::expect(call);
    return {.diagonal = Scheme::diagonal};
  }

  Triangular(const Call& call, Outputs<T>&) : call_(call) {}

  void begin_panel(const Tile<T>&, Place at) override { entry_ = at.entry; }

  void announce(const Tile<T>& tile, int64_t first_row, int rows) override {
    for (const Array* array : {&call_.result, &call_.upstream}) {
      if (!*array) continue;
      for_each_run(*array, tile, first_row, rows, [&](const Matrix& run, int, int count) {
        if (run.column_stride == 1) tile.ahead.add(run.data, count * item_size(run.dtype));
      });
    }
  }

  void consume(const Tile<T>& tile, T* values) override {
    for_each_run(call_.result, tile, tile.first_row, tile.rows,
                 [&](const Matrix& run, int at, int count) { run.write(0, 0, count, values + at); });
  }

  void supply(const Tile<T>& tile, T*, T* pull) override {
    read(call_.upstream, tile, pull);
    // The driver halves the diagonal, expecting it to have been counted twice.
    for (int r = 0; r < tile.rows; ++r) {
      if (tile.diagonal(r) >= 0) pull[r * tile.ld + tile.diagonal(r)] *= 2;
    }
  }

  bool recall(const Tile<T>& tile, T* values) override {
    if (!call_.result || call_.result.dtype != kDtypeOf<T>) return false;
    read(call_.result, tile, values);
    return true;
  }

 private:
  // Calls visit(stored run, index in the plane, length) for each line.
  template <class Visit>
  void for_each_run(const Array& array, const Tile<T>& tile, int64_t first_row, int rows, Visit visit) const {
    const Matrix flat = call_.batch.matrix(array, entry_);
    for (int r = 0; r < rows; ++r) {
      const int begin = int(std::max<int64_t>(first_row + r - tile.first_column + 1 - Scheme::diagonal, 0));
      if (begin >= tile.columns) break;
      const Run run = Scheme::locate(call_.n(), first_row + r, tile.first_column + begin);
      visit(Matrix{flat.at(0, run.first), flat.dtype, 0, run.stride * flat.column_stride}, r * tile.ld + begin,
            tile.columns - begin);
    }
  }

  void read(const Array& array, const Tile<T>& tile, T* plane) const {
    if (tile.crosses_diagonal() || tile.columns < tile.ld) std::fill_n(plane, tile.size(), T(0));
    for_each_run(array, tile, tile.first_row, tile.rows,
                 [&](const Matrix& run, int at, int count) { run.read(0, 0, count, plane + at); });
  }

  const Call& call_;
  int64_t entry_ = 0;
};

// Adds option * value to entry (i, j >= i) of a packed matrix, in place: the step of the blocked factorisations. It
// has no derivative. left is (1, 3): the matrix's order, and the i and the j at which x1 and x2 start.
template <class T>
class PackedUpdate : public Sink<T> {
  struct Block {
    int64_t order, first_i, first_j;
  };
  static Block block_of(const Call& call) {
    const Array& place = call.in.left;
    require(place.dtype == Dtype::kInt64 && place.elements() == 3 && place.contiguous(), "bad block");
    return {place.as<int64_t>()[0], place.as<int64_t>()[1], place.as<int64_t>()[2]};
  }

 public:
  static SinkTraits describe(const Call& call) {
    const auto [order, i, j] = block_of(call);
    require(0 <= i && i + call.n() <= order && 0 <= j && j + call.m() <= order, "bad block");
    require(!call.backward() && call.result.dtype == kDtypeOf<T>, "an update is forward only, in the points' dtype");
    call.expect_result(1, order * (order + 1) / 2);
    return {};
  }

  PackedUpdate(const Call& call, Outputs<T>&) : call_(call), block_(block_of(call)) {}

  void begin_panel(const Tile<T>&, Place at) override {
    data_ = call_.batch.matrix(call_.result, at.entry).template row<T>(0);
  }

  void consume(const Tile<T>& tile, T* values) override {
    const int64_t i = block_.first_i + tile.first_row, j = block_.first_j + tile.first_column;
    // The leading half is stored along j, and the trailing half along i.
    const int64_t leading = std::clamp<int64_t>((block_.order + 1) / 2 - i, 0, tile.rows),
                  trailing = tile.rows - leading;
    for (int64_t r = 0; r < leading; ++r) {
      const int64_t skipped = std::max<int64_t>(i + r - j, 0);
      add(values + r * tile.ld + skipped, tile.columns - skipped, i + r, j + skipped);
    }
    if (trailing == 0) return;
    T* turned = tile.plane(turned_);
    copy_transposed<T>(lines<const T>(values + leading * tile.ld, tile.ld), trailing, tile.columns,
                       lines(turned, trailing));
    for (int64_t c = 0; c < tile.columns; ++c) {
      add(turned + c * trailing, std::min(trailing, j + c - (i + leading) + 1), i + leading, j + c);
    }
  }

  void supply(const Tile<T>&, T*, T*) override {}  // describe() refuses backward

 private:
  void add(const T* values, int64_t count, int64_t i, int64_t j) const {
    if (count <= 0) return;
    T* to = data_ + FullPacked::locate(block_.order, i, j).first;
    const T factor = T(call_.option);
#pragma omp simd
    for (int64_t k = 0; k < count; ++k) to[k] += factor * values[k];
  }

  const Call& call_;
  const Block block_;
  T* data_ = nullptr;
  Buffer<T> turned_;
};

}  // namespace

PK_DEFINE_SINK(condensed_sink, Triangular<T, Condensed>);
PK_DEFINE_SINK(packed_sink, Triangular<T, FullPacked>);
PK_DEFINE_SINK(packed_update_sink, PackedUpdate<T>);

}  // namespace pairkit
