// One pair per batch entry. A tile holds a run of entries, so the measures serve here unchanged.
#include "pairs/drivers.h"
#include "pairs/measure.h"
#include "pairs/plan.h"

namespace pairkit {
namespace {

// Makes each pair (x - y + shift, 0). The subtraction's rounding error is kept, as the shift may cancel the
// rest.
template <class T>
class Shifter {
  using V = Vec<T>;

 public:
  explicit Shifter(double shift) : high_(T(shift)), low_(T(shift - high_)) {}

  void apply(Tile<T>& tile) {
    const int64_t d = tile.d, stride = round_up(d, kLanes<T>);
    if (!zeros_.data()) zeros_.zeroed(d);
    T* to = differences_.reserve(tile.columns * stride);
    const auto shifted = [high = high_, low = low_](V x, V y) {
      const V difference = x - y, lost_y = x - difference;
      const V error = (x - (difference + lost_y)) + (lost_y - y);
      return (difference + high) + keep(error == error, error + low);
    };
    for (int c = 0; c < tile.columns; ++c, to += stride) {
      const T *x = tile.x[c], *y = tile.y[c];
      int64_t k = 0;
      for (; k + kLanes<T> <= d; k += kLanes<T>) store(to + k, shifted(load(x + k), load(y + k)));
      if (k < d) store(to + k, shifted(load_first(x + k, int(d - k)), load_first(y + k, int(d - k))));
      tile.x[c] = to;
      tile.y[c] = zeros_.data();
    }
  }

 private:
  T high_, low_;
  Buffer<T> differences_, zeros_;
};

}  // namespace

template <class T>
void walk_row_by_row(const Call& call, Team& team) {
  const Batch& batch = call.batch;
  const int64_t d = call.d(), entries = batch.entries();
  require(call.n() == 1 && call.m() == 1 && !call.symmetric(), "row-by-row calls take two single rows");
  require(!call.in.weights && call.terms.empty(), "row-by-row calls take no weights or kernel");
  call.expect_result(1, 1);
  // Several passes read a tile's points, so they should stay in L1.
  const int64_t width = std::clamp<int64_t>(4096 / (d * sizeof(T)) / 4 * 4, 4, 128), tiles = ceil_div(entries, width);
  // A pair that reuses neither of its points costs several times a tiled one.
  const int shards = 4.0 * tile_work(entries, d) < kSerialWork ? 1 : int(std::min<int64_t>(team.threads(), tiles));
  const bool shifts = call.measure != "similarity" && call.option != 0;
  Totals<T> x1_gradient, x2_gradient;
  x1_gradient.open(call.gradients.x1, batch, shards, true);
  x2_gradient.open(call.gradients.x2, batch, shards, true);

  team.run(shards, [&](int shard) {
    const MeasurePointer<T> measure = make_measure<T>(call, false);
    Shifter<T> shifter(call.option);
    Tile<T> tile(Layout::kPaired, d);
    tile.rows = 1;
    Buffer<T> values, pulls, row_sums, column_sums;
    int64_t unreported = 0;
    for (int64_t index = tiles * shard / shards; index < tiles * (shard + 1) / shards; ++index) {
      const int64_t first = index * width;
      const int count = int(std::min(width, entries - first));
      tile.start_panel(first, count);
      tile.x.load_each([&](int c) { return batch.matrix(call.in.x1, first + c); }, count, d);
      tile.y.load_each([&](int c) { return batch.matrix(call.in.x2, first + c); }, count, d);
      if (shifts) shifter.apply(tile);
      measure->evaluate(tile, tile.plane(values));
      if (call.backward()) {
        T* pull = pulls.zeroed(tile.ld);
        for (int c = 0; c < count; ++c) batch.matrix(call.upstream, first + c).read(0, 0, 1, pull + c);
        const int64_t size = count * d + kLanes<T>;
        const Partials<T> to{x1_gradient ? row_sums.reserve(size) : nullptr,
                             x2_gradient ? column_sums.zeroed(size) : nullptr};
        measure->differentiate(tile, values.data(), pull, to);
        for (int c = 0; c < count; ++c) {
          if (to.rows) x1_gradient.add(shard, first + c, 0, to.rows + c * d, d);
          if (to.columns) x2_gradient.add(shard, first + c, 0, to.columns + c * d, d);
        }
      } else {
        Matrix{call.result.data, call.result.dtype, 0, 1}.write(0, first, count, values.data());
      }
      unreported += tile_work(count, d);
      if (unreported > kWorkPerPoll) team.advance(std::exchange(unreported, 0));
    }
  });
  x1_gradient.close();
  x2_gradient.close();
}

template void walk_row_by_row<float>(const Call&, Team&);
template void walk_row_by_row<double>(const Call&, Team&);

}  // namespace pairkit
