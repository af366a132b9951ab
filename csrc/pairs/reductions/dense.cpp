// Stores each value, with a line for each row of x1. A triangle is mirrored, which makes it exactly symmetric.
#include "pairs/operation.h"
#include "pairs/reductions/in_order.h"

namespace pairkit {
namespace {

constexpr int64_t kMirrorWidth = 24;

template <class T>
class Dense : public InOrder<T> {
  using InOrder<T>::call_;

 public:
  struct Record : ReductionRecord<T> {
    Record(const Fields& fields, Call& call) {
      call.expect_result(call.n(), call.pairs->partners(call));
      // Mirroring costs more than computing a narrow pair again.
      const bool fused = call.measure_traits.fuses && !call.params && !call.weights && call.d() <= kMirrorWidth;
      this->traits = {.transposed = turns(call),
                      .uses_symmetry = call.backward() || !fused,
                      .takes_picks = true,
                      .form = fields.flag("centred") ? Form::kCentred : Form::kValue};
    }
  };

  Dense(const Record&, const Call& call) : InOrder<T>(call) {}

  void begin_panel(const Tile<T>&, Place at) override {
    const auto view = [&](const Array& array) {
      const Matrix matrix = call_.batch.matrix(array, at.entry);
      return turns(call_) ? matrix.transposed() : matrix;
    };
    if (call_.result) result_ = view(call_.result);
    if (call_.upstream) upstream_ = view(call_.upstream);
  }

  Lines<T> destination(const Tile<T>& tile) override {
    if (tile.triangle || !result_.holds<T>()) return {};
    return {result_.row<T>(tile.first_row) + tile.first_column, result_.row_stride, tile.columns};
  }

  void announce(const Tile<T>& tile, int64_t first_row, int rows) override {
    const auto add = [&](const Matrix& matrix) {
      const Matrix block = matrix.from(first_row, tile.first_column);
      const int64_t size = item_size(block.dtype);
      for (int r = 0; r < rows && block.column_stride == 1; ++r) tile.ahead.add(block.at(r, 0), tile.columns * size);
      for (int c = 0; c < tile.columns && block.row_stride == 1; ++c) tile.ahead.add(block.at(0, c), rows * size);
    };
    if (call_.result) add(result_);
    if (call_.upstream) add(upstream_);
    if (tile.triangle) add((call_.backward() ? upstream_ : result_).transposed());
  }

  void consume(const Tile<T>& tile, T* values) override {
    const int rows = tile.rows, columns = tile.columns, ld = tile.ld;
    // Columns [begin, begin + rows) hold the square on the diagonal. Once that is symmetric, whole lines can
    // be stored.
    const int begin = tile.first_counted(0);
    for (int r = 1; r < rows && tile.crosses_diagonal(); ++r) {
      for (int c = begin; c < tile.diagonal(r); ++c)
        values[r * ld + c] = values[(c - tile.diagonal(0)) * ld + tile.diagonal(r)];
    }
    const auto place = [&](const Matrix& matrix) { return matrix.from(tile.first_row, tile.first_column + begin); };
    write(place(result_), rows, columns - begin, values + begin, ld);
    if (!tile.triangle) return;
    const Matrix mirror = place(result_.transposed());
    if (mirror.dtype == kDtypeOf<T>) return write(mirror, rows, columns - begin, values + begin, ld);
    // Conversions vectorise only along lines.
    T* turned = tile.plane(turned_);
    transpose_block<T>(values + begin, ld, rows, columns - begin, turned, rows);
    write(mirror.transposed(), columns - begin, rows, turned, rows);
  }

  void supply(const Tile<T>& tile, T*, T* pull) override {
    read(upstream_, tile, pull);
    if (!tile.triangle) return;
    T* mirrored = tile.plane(turned_);
    read(upstream_.transposed(), tile, mirrored);
    map_planes(tile.size(), pull, [](Vec<T> a, Vec<T> b) { return a + b; }, pull, mirrored);
  }

  bool recall(const Tile<T>& tile, T* values) override {
    if (!call_.result || call_.result.dtype != kDtypeOf<T>) return false;
    read(result_, tile, values);
    return true;
  }

 private:
  // A few columns would leave most lanes empty, so then the rows take the lanes.
  static bool turns(const Call& call) { return 4 * call.m() < 3 * kStrip<T> && call.n() >= 2 * call.m(); }

  static void write(const Matrix& block, int rows, int columns, const T* from, int ld) {
    const Matrix turned = block.transposed();
    if (block.column_stride != 1 && turned.holds<T>()) {
      return transpose_block<T>(from, ld, rows, columns, turned.row<T>(0), turned.row_stride);
    }
    for (int r = 0; r < rows; ++r) block.write(r, 0, columns, from + r * ld);
  }

  static void read(const Matrix& matrix, const Tile<T>& tile, T* plane) {
    const Matrix block = matrix.from(tile.first_row, tile.first_column), turned = block.transposed();
    const bool by_column = !block.holds<T>() && turned.holds<T>();
    if (by_column) {
      transpose_block<T>(turned.row<T>(0), turned.row_stride, tile.columns, tile.rows, plane, tile.ld);
    }
    for (int r = 0; r < tile.rows; ++r) {
      T* line = plane + r * tile.ld;
      if (!by_column) block.read(r, 0, tile.columns, line);
      std::fill(line + tile.columns, line + tile.ld, line[tile.columns - 1]);
    }
  }

  Matrix result_{}, upstream_{};
  Buffer<T> turned_;
};

}  // namespace

PK_REDUCTION(dense, Dense, "all", "listed", "rowwise");

}  // namespace pairkit
