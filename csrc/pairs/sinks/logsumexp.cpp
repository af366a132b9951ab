// log sum_j exp(log k_ij + bias_j), with the bias in `right`, as a running maximum and a sum relative to it.
// The result has those two as its columns, the second as a logarithm: far in the tails their sum has too few
// digits to give backward its weights. The maximum counts as a constant.
#include "pairs/sink.h"

namespace pairkit {
namespace {

template <class T>
class LogSumExp : public Sink<T> {
  using V = Vec<T>;

 public:
  static SinkTraits describe(const Call& call) {
    if (call.in.right) Call::expect(call.in.right, call.m(), 1);
    require(bool(call.result), "logsumexp's backward needs its result");
    call.expect_result(call.n(), 2);
    return {.output = SinkTraits::Output::kPerColumn,
            .transposed = true,
            .uses_symmetry = false,
            .repeatable = true,
            .form = Form::kLog};
  }

  LogSumExp(const Call& call, Outputs<T>& outputs) : call_(call), bias_gradient_(outputs.right) {}

  void begin_panel(const Tile<T>& tile, Place at) override {
    at_ = at;
    result_ = call_.batch.matrix(call_.result, at.entry).transposed();
    if (!call_.backward()) {
      std::fill_n(peaks_, tile.ld, std::numeric_limits<T>::lowest());
      std::fill_n(sums_, tile.ld, 0.0);
      std::fill_n(carries_, tile.ld, 0.0);
      return;
    }
    std::fill(peaks_ + tile.columns, peaks_ + tile.ld, T(0));
    std::fill(factors_ + tile.columns, factors_ + tile.ld, T(0));
    result_.read(0, tile.first_column, tile.columns, peaks_);
    result_.read(1, tile.first_column, tile.columns, sums_);
    call_.batch.matrix(call_.upstream, at.entry).transposed().read(1, tile.first_column, tile.columns, factors_);
    // A sum with no terms has no gradient.
    for (int c = 0; c < tile.columns; ++c) factors_[c] *= sums_[c] == -kInfinity<double> ? 0 : T(std::exp(-sums_[c]));
  }

  void consume(const Tile<T>& tile, T* values) override {
    add_bias(tile, values);
    const int size = tile.size(), ld = tile.ld;
    for (int c = 0; c < ld; c += kLanes<T>) {
      const V earlier = load(peaks_ + c);
      V peak = earlier, sum{};
      for (int i = c; i < size; i += ld) peak = greater(load(values + i), peak);
      // An infinite term makes the result infinite through its peak alone.
      for (int i = c; i < size; i += ld)
        sum += exponential(keep(load(values + i) != kInfinity<T>, load(values + i) - peak));
      store(peaks_ + c, peak);
      for (int i = 0; i < kLanes<T>; ++i) {
        double &total = sums_[c + i], &carry = carries_[c + i];
        if (peak[i] != earlier[i]) total *= std::exp(double(earlier[i]) - peak[i]), carry = 0;
        const double corrected = sum[i] - carry, next = total + corrected;
        carry = (next - total) - corrected;
        total = next;
      }
    }
  }

  void end_panel(const Tile<T>& tile, Place) override {
    if (call_.backward()) return;
    for (int c = 0; c < tile.columns; ++c) sums_[c] = std::log(sums_[c]);
    result_.write(0, tile.first_column, tile.columns, peaks_);
    result_.write(1, tile.first_column, tile.columns, sums_);
  }

  bool needs_values() const override { return true; }

  void supply(const Tile<T>& tile, T* values, T* pull) override {
    std::copy_n(values, tile.size(), pull);
    add_bias(tile, pull);
    double row_sums[kMaxSide];
    for (int r = 0; r < tile.rows; ++r) {
      T* line = pull + r * tile.ld;
      V sum{};
      const auto weigh = [&](V term, V peak, V factor) {
        const V weight = factor * exponential(lesser(V{}, term - peak));
        sum += weight;
        return weight;
      };
      map_planes(tile.ld, line, weigh, line, peaks_, factors_);
      row_sums[r] = sum_lanes(sum);
    }
    if (bias_gradient_) bias_gradient_.add(at_.shard, at_.entry, tile.first_row, row_sums, tile.rows);
  }

 private:
  void add_bias(const Tile<T>& tile, T* plane) const {
    if (!call_.in.right) return;
    T bias[kMaxSide];
    call_.batch.matrix(call_.in.right, at_.entry).transposed().read(0, tile.first_row, tile.rows, bias);
    for (int r = 0; r < tile.rows; ++r) {
      map_planes(tile.ld, plane + r * tile.ld, [shift = bias[r]](V v) { return v + shift; }, plane + r * tile.ld);
    }
  }

  const Call& call_;
  Totals<double>& bias_gradient_;
  Place at_{};
  Matrix result_{};
  T peaks_[kMaxSide], factors_[kMaxSide];
  double sums_[kMaxSide], carries_[kMaxSide];
};

}  // namespace

PK_DEFINE_SINK(logsumexp_sink, LogSumExp<T>);

}  // namespace pairkit
