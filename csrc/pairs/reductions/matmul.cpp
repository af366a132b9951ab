// K @ v. Forward is the dot core's contraction, with v's rows as the points and the
// kernel's values as the weights; backward's weights are the dot core's totals of v and the upstream
// gradient.
#include "pairs/collector.h"
#include "pairs/operation.h"
#include "pairs/outer.h"

namespace pairkit {
namespace {

// Adds Σ_r v[r][k] * values[r][c] to sums[k][c]. The general contraction loads a value for each multiply-add;
// a register tile shares the load between several columns of v.
template <class T>
__attribute__((noinline)) void add_products(const Tile<T>& v, const T* values, T* sums) {
  const int ld = v.ld, rows = v.rows;
  const int64_t step = rows > 1 ? v.x[1] - v.x[0] : 0;
  const auto block = [&]<int Count, int Strips>(int64_t first, int64_t strip) __attribute__((always_inline)) {
    Vec<T> total[Count][Strips * kStripVectors] = {};
    add_outer_products(Scalars<T>{v.x[0] + first, 1, step}, values + strip * kStrip<T>, ld, rows, total);
    add_block(total, sums + first * ld + strip * kStrip<T>, ld);
  };
  const int64_t strips = ld / kStrip<T>, grouped = v.d / 6 * 6;
  for (int64_t strip = 0; strip < strips; ++strip) {
    for (int64_t first = 0; first < grouped; first += 6) block.template operator()<6, 1>(first, strip);
  }
  // The last few columns of v take more strips at once, or each sum would wait for its last addition.
  for_groups<2>(grouped, v.d, [&]<int Count>(int64_t first) __attribute__((always_inline)) {
    for_groups<4 / Count>(0, strips, [&]<int Strips>(int64_t strip) __attribute__((always_inline)) {
      block.template operator()<Count, Strips>(first, strip);
    });
  });
}

template <class T>
class Matmul : public Reduction<T> {
 public:
  // The gradient of v is a matmul of its own.
  struct Record : ReductionRecord<T> {
    Array v;  // (m, c)
    Totals<T> result;

    Record(const Fields& fields, Call& call) : v(fields.tensor("v")) {
      require(v.dims >= 2, "matmul needs a right-hand side");
      call.include(v, call.m(), v.size(-1));
      call.expect_result(call.n(), v.size(-1));
      call.sum_result(result, call.side_of_x1());
      this->traits = {.output = ReductionTraits::Output::kSummed,
                      .transposed = true,
                      .form = fields.flag("centred") ? Form::kCentred : Form::kValue,
                      .pair_work = v.size(-1)};
    }
  };

  Matmul(Record& record, const Call& call)
      : record_(record),
        call_(call),
        collector_(call.one_set() ? &record.result : nullptr, &record.result),
        v_(Layout::kAcross, record.v.size(-1)),
        mirror_(Layout::kAcross, v_.d) {
    v_.masks = false;
  }

  void begin_panel(const Tile<T>& tile, Place at) override {
    at_ = at;
    right_ = call_.batch.matrix(record_.v, at.entry);
    v_.layout = mirror_.layout = tile.layout;
    v_.triangle = mirror_.triangle = tile.triangle;
    if (call_.backward()) {
      upstream_ = call_.batch.matrix(call_.upstream, at.entry);
      v_.load_columns(upstream_, tile.first_column, tile.columns);
      if (tile.triangle) mirror_.load_columns(right_, tile.first_column, tile.columns);
    } else {
      // Only a triangle reads v at the columns; otherwise any readable row will do.
      const Matrix first_row{right_.data, right_.dtype, 0, right_.column_stride};
      v_.load_columns(tile.triangle ? right_ : first_row, tile.first_column, tile.columns);
    }
  }

  void consume(const Tile<T>& tile, T* values) override {
    v_.load_rows(right_, tile.first_row, tile.rows);
    tile.trim(values, T(0.5));
    Partials<T> to = collector_.begin_tile(v_);
    if (v_.layout == Layout::kAcross) add_products(v_, values, std::exchange(to.columns, nullptr));
    if (to.rows || to.columns) contract(Dot{}, v_, values, to);
    collector_.end_tile(v_, at_);
  }

  void end_panel(const Tile<T>&, Place at) override { collector_.end_panel(v_, at); }

  void supply(const Tile<T>& tile, T*, T* pull) override {
    v_.load_rows(right_, tile.first_row, tile.rows);
    reducer_.reduce(Dot{}, v_, pull);
    if (!tile.triangle) return;
    T* mirrored = tile.plane(mirrored_);
    mirror_.load_rows(upstream_, tile.first_row, tile.rows);
    reducer_.reduce(Dot{}, mirror_, mirrored);
    map_planes(tile.size(), pull, [](Vec<T> a, Vec<T> b) { return a + b; }, pull, mirrored);
  }

 private:
  const Record& record_;
  const Call& call_;
  Place at_{};
  Matrix right_{}, upstream_{};
  Collector<T> collector_;
  Tile<T> v_, mirror_;
  Reducer<T> reducer_;
  Buffer<T> mirrored_;
};

}  // namespace

PK_REDUCTION(matmul, Matmul, "all", "sets");

}  // namespace pairkit
