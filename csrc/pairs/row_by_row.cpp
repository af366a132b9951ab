// One pair per batch entry. A tile holds a run of entries, so the measures serve here unchanged.
#include "pairs/drivers.h"
#include "pairs/measure.h"
#include "pairs/plan.h"

namespace pairkit {
namespace {

// One operand's rows, and its gradient.
template <class T>
class Side {
 public:
  Side(const Batch& batch, const Array& points)
      : batch_(batch), points_(points), spacing_(batch.spacing(points)), shared_(batch.shares(points)) {}

  void load(int64_t first, int count, Points<T>& to) const {
    const int64_t d = points_.size(-1);
    if (first % spacing_.length + count > spacing_.length) {
      return to.load_each([&](int c) { return batch_.matrix(points_, first + c); }, count, d);
    }
    Matrix run = batch_.matrix(points_, first);
    run.row_stride = spacing_.stride;
    to.load(run, 0, count, d);
  }

  void open_gradient(const Array& gradient, Team& team, int shards) {
    gradient_.open(gradient, batch_, team, shards, true);
  }
  bool wants_gradient() const { return bool(gradient_); }
  void add_gradient(int shard, int64_t first, int count, const T* rows) {
    const int64_t d = points_.size(-1);
    if (!gradient_) return;
    if (!shared_) return gradient_.add(shard, first, 0, rows, count * d);
    for (int c = 0; c < count; ++c) gradient_.add(shard, first + c, 0, rows + c * d, d);
  }
  void close() { gradient_.close(); }

 private:
  const Batch& batch_;
  const Array& points_;
  Batch::Spacing spacing_;
  bool shared_;
  Totals<T> gradient_;
};

// Turns a tile's pairs into the origin against x - y + shift, so that a norm can use any layout and needs one
// gradient. The subtraction's rounding error is kept, as the shift may cancel the rest.
template <class T>
class Differences {
  using V = Vec<T>;

 public:
  explicit Differences(double shift) : high_(T(shift)), low_(T(shift - high_)) {}

  void apply(Tile<T>& tile) {
    const int64_t d = tile.d;
    T* to = differences_.reserve(tile.columns * d + kLanes<T>);
    if (tile.x.gapless() && tile.y.gapless()) {
      subtract(tile.x[0], tile.y[0], tile.columns * d, to);
    } else {
      for (int c = 0; c < tile.columns; ++c) subtract(tile.x[c], tile.y[c], d, to + c * d);
    }
    tile.x.point_at(origin_.data() ? origin_.data() : origin_.zeroed(d), d, 1, d);
    tile.y.point_at(to, d, tile.columns, d);
  }

 private:
  void subtract(const T* xs, const T* ys, int64_t count, T* to) const {
    const auto shifted = [high = high_, low = low_](V x, V y) {
      const V difference = x - y, lost_y = x - difference;
      const V error = (x - (difference + lost_y)) + (lost_y - y);
      return (difference + high) + keep(error == error, error + low);
    };
    int64_t k = 0;
    for (; k + kLanes<T> <= count; k += kLanes<T>) store(to + k, shifted(load(xs + k), load(ys + k)));
    if (k < count) store(to + k, shifted(load_first(xs + k, int(count - k)), load_first(ys + k, int(count - k))));
  }

  T high_, low_;
  Buffer<T> differences_, origin_;
};

template <class T>
class RowWalker {
 public:
  RowWalker(const Call& call, Side<T>& x1, Side<T>& x2, int shard)
      : call_(call),
        x1_(x1),
        x2_(x2),
        upstream_(call.batch, call.backward() ? call.upstream : call.result),
        shard_(shard),
        measure_(make_measure<T>(call, false)),
        differences_(call.option),
        tile_(layout(call), call.d()) {
    tile_.rows = 1;
  }

  // Several passes read a tile's points, so they should stay in L1.
  static int64_t width(const Call& call) {
    if (layout(call) == Layout::kAcross) return 32 * kLanes<T>;
    return std::clamp<int64_t>(8192 / (call.d() * sizeof(T)) / 4 * 4, 4, 128);
  }

  void walk(int64_t first, int count) {
    tile_.start_panel(first, count);
    x1_.load(first, count, tile_.x);
    x2_.load(first, count, tile_.y);
    if (tile_.layout != Layout::kPaired) differences_.apply(tile_);
    measure_->evaluate(tile_, tile_.plane(values_));
    if (call_.backward()) return backward(first, count);
    Matrix{call_.result.data, call_.result.dtype, 0, 1}.write(0, first, count, values_.data());
  }

 private:
  static Layout layout(const Call& call) {
    if (call.measure == "similarity") return Layout::kPaired;
    return call.d() < kLanes<T> ? Layout::kAcross : Layout::kAlong;
  }

  void backward(int64_t first, int count) {
    const int64_t d = tile_.d, size = (tile_.layout == Layout::kAcross ? tile_.ld : count) * d + kLanes<T>;
    T* pull = pull_.zeroed(tile_.ld);
    upstream_.load(first, count, incoming_);
    for (int c = 0; c < count; ++c) pull[c] = *incoming_[c];
    T *of_x1 = x1_sums_.reserve(size), *of_x2 = x2_sums_.reserve(size);
    if (tile_.layout == Layout::kPaired) {
      measure_->differentiate(tile_, values_.data(), pull,
                              {x1_.wants_gradient() ? of_x1 : nullptr, x2_.wants_gradient() ? of_x2 : nullptr});
    } else {
      const bool turned = tile_.layout == Layout::kAcross;
      measure_->differentiate(tile_, values_.data(), pull, {nullptr, (turned ? x2_sums_ : x1_sums_).zeroed(size)});
      if (turned) copy_transposed<T>(lines<const T>(of_x2, tile_.ld), d, count, lines(of_x1, d));
      for (int64_t k = 0; k < count * d; k += kLanes<T>) store(of_x2 + k, T(0) - load(of_x1 + k));
    }
    x1_.add_gradient(shard_, first, count, of_x1);
    x2_.add_gradient(shard_, first, count, of_x2);
  }

  const Call& call_;
  Side<T>&x1_, &x2_;
  Side<T> upstream_;
  Points<T> incoming_;
  int shard_;
  MeasurePointer<T> measure_;
  Differences<T> differences_;
  Tile<T> tile_;
  Buffer<T> values_, pull_, x1_sums_, x2_sums_;
};

}  // namespace

template <class T>
void walk_row_by_row(const Call& call, Team& team) {
  const int64_t d = call.d(), entries = call.batch.entries();
  require(call.n() == 1 && call.m() == 1 && !call.symmetric(), "row-by-row calls take two single rows");
  require(!call.in.weights && call.terms.empty(), "row-by-row calls take no weights or kernel");
  call.expect_result(1, 1);
  const int64_t width = RowWalker<T>::width(call), tiles = ceil_div(entries, width);
  // A pair that reuses neither of its points costs several times a tiled one.
  const int shards = 4.0 * tile_work(entries, d) < kSerialWork ? 1 : int(std::min<int64_t>(team.threads(), tiles));
  Side<T> x1(call.batch, call.in.x1), x2(call.batch, call.in.x2);
  x1.open_gradient(call.gradients.x1, team, shards);
  x2.open_gradient(call.gradients.x2, team, shards);

  team.run(shards, [&](int shard) {
    RowWalker<T> walker(call, x1, x2, shard);
    int64_t unreported = 0;
    for (int64_t index = tiles * shard / shards; index < tiles * (shard + 1) / shards; ++index) {
      walker.walk(index * width, int(std::min(width, entries - index * width)));
      unreported += tile_work(width, d);
      if (unreported > kWorkPerPoll) team.advance(std::exchange(unreported, 0));
    }
  });
  x1.close();
  x2.close();
}

template void walk_row_by_row<float>(const Call&, Team&);
template void walk_row_by_row<double>(const Call&, Team&);

}  // namespace pairkit
