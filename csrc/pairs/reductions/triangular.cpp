// One triangle of a symmetric matrix, stored flat. A storage scheme says where a row's pairs (i, j >= i) lie.
#include "pairs/operation.h"

namespace pairkit {
namespace {

struct Run {
  int64_t first, stride;
};

// SciPy's order: (0, 1), (0, 2), ..., (n - 2, n - 1).
struct CondensedOrder {
  static constexpr int diagonal = 0;
  static void expect(Call& call) { call.expect_result(1, call.n() * (call.n() - 1) / 2); }
  static Run locate(int64_t n, int64_t i, int64_t j) { return {i * (2 * n - i - 1) / 2 + j - i - 1, 1}; }
};

// LAPACK's rectangular full packed layout, with TRANSR = 'N' and UPLO = 'L'.
struct FullPacked {
  static constexpr int diagonal = 1;
  static void expect(Call& call) { call.expect_result(1, call.n() * (call.n() + 1) / 2); }
  static Run locate(int64_t n, int64_t i, int64_t j) {
    const int64_t odd = n % 2, half = (n + 1) / 2, height = n + 1 - odd;
    if (i < half) return {i * height + j + 1 - odd, 1};
    return {(j - half + odd) * height + i - half, height};
  }
};

template <class T, class Scheme>
class Triangular : public Reduction<T> {
 public:
  struct Record : ReductionRecord<T> {
    Record(const Fields&, Call& call) {
      require(call.pairs->has_diagonal() == Scheme::diagonal, "the triangle and its storage differ in the diagonal");
      Scheme::expect(call);
    }
  };

  Triangular(const Record&, const Call& call) : call_(call) {}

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
    // The walk halves the diagonal, expecting it to have been counted twice.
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

template <class T>
using Condensed = Triangular<T, CondensedOrder>;
template <class T>
using PackedTriangle = Triangular<T, FullPacked>;

// Adds factor * value to entry (i, j >= i) of a packed matrix, in place: the step of the blocked factorisations. It
// has no derivative.
template <class T>
class PackedUpdate : public Reduction<T> {
 public:
  struct Record : ReductionRecord<T> {
    int64_t order;             // the matrix's
    int64_t first_i, first_j;  // at which x1 and x2 start
    T factor;

    Record(const Fields& fields, Call& call)
        : order(fields.integer("order")),
          first_i(fields.integer("first_i")),
          first_j(fields.integer("first_j")),
          factor(T(fields.number("factor"))) {
      require(0 <= first_i && first_i + call.n() <= order && 0 <= first_j && first_j + call.m() <= order,
              "the block lies outside the matrix");
      require(!call.backward() && call.result.dtype == kDtypeOf<T>, "an update is forward only, in the points' dtype");
      call.expect_result(1, order * (order + 1) / 2);
    }
  };

  PackedUpdate(const Record& record, const Call& call) : call_(call), block_(record) {}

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
    transpose_block<T>(values + leading * tile.ld, tile.ld, trailing, tile.columns, turned, trailing);
    for (int64_t c = 0; c < tile.columns; ++c) {
      add(turned + c * trailing, std::min(trailing, j + c - (i + leading) + 1), i + leading, j + c);
    }
  }

 private:
  void add(const T* values, int64_t count, int64_t i, int64_t j) const {
    if (count <= 0) return;
    T* to = data_ + FullPacked::locate(block_.order, i, j).first;
    const T factor = block_.factor;
#pragma omp simd
    for (int64_t k = 0; k < count; ++k) to[k] += factor * values[k];
  }

  const Call& call_;
  const Record& block_;
  T* data_ = nullptr;
  Buffer<T> turned_;
};

}  // namespace

PK_REDUCTION(condensed, Condensed, "triangle");
PK_REDUCTION(packed, PackedTriangle, "triangle");
PK_REDUCTION(packed_update, PackedUpdate, "all");

}  // namespace pairkit
