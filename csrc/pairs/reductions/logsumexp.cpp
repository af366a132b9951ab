// log sum_j exp(log k_ij + bias_j), as a running maximum and a sum relative to it.
// The result has those two as its columns, the second as a logarithm: far in the tails their sum has too few
// digits to give backward its weights. The maximum counts as a constant.
#include "base/elementary.h"
#include "pairs/operation.h"

namespace pairkit {
namespace {

template <class T>
class LogSumExp : public Reduction<T> {
  using V = Vec<T>;

 public:
  struct Record : ReductionRecord<T> {
    Array bias;  // (m, 1), if there is one
    Totals<double> bias_gradient;

    Record(const Fields& fields, Call& call) : bias(fields.tensor("bias")) {
      if (bias) call.include(bias, call.m(), 1);
      require(bool(call.result), "logsumexp's backward needs its result");
      call.expect_result(call.n(), 2);
      call.sum_gradient(bias_gradient, "bias", bias, Side::kX2);
      this->traits = {.output = ReductionTraits::Output::kPerQuery,
                      .transposed = true,
                      .uses_symmetry = false,
                      .repeatable = true,
                      .form = Form::kLog};
    }
  };

  LogSumExp(Record& record, const Call& call) : call_(call), bias_(record.bias), bias_gradient_(record.bias_gradient) {}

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
    for (int c = 0; c < tile.columns; ++c) {
      factors_[c] *= factors_[c] == 0 || sums_[c] == -kInfinity<double> ? 0 : T(std::exp(-sums_[c]));
    }
  }

  void consume(const Tile<T>& tile, T* values) override {
    add_bias(tile, values);
    const int size = tile.size(), ld = tile.ld;
    for (int c = 0; c < ld; c += 2 * kLanes<T>) {
      // Two vectors at a time, as each is one chain of dependent steps.
      T earlier[2 * kLanes<T>], sums[2 * kLanes<T>];
      std::copy_n(peaks_ + c, 2 * kLanes<T>, earlier);
      V peak[2] = {load(earlier), load(earlier + kLanes<T>)}, sum[2] = {};
      for (int i = c; i < size; i += ld) {
        PK_UNROLL
        for (int k = 0; k < 2; ++k) peak[k] = greater(load(values + i + k * kLanes<T>), peak[k]);
      }
      for (int i = c; i < size; i += ld) {
        PK_UNROLL
        for (int k = 0; k < 2; ++k) {
          // An infinite term makes the result infinite through its peak alone.
          const V term = load(values + i + k * kLanes<T>);
          sum[k] += power_of_two(keep(term != kInfinity<T>, term - peak[k]) * kLog2E<T>);
        }
      }
      PK_UNROLL
      for (int k = 0; k < 2; ++k) store(peaks_ + c + k * kLanes<T>, peak[k]), store(sums + k * kLanes<T>, sum[k]);
      for (int i = 0; i < 2 * kLanes<T>; i += kLanes<double>) add_sums(c + i, earlier + i, sums + i);
    }
  }

  void complete(const Tile<T>& tile, Place) override {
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
        const V weight = factor * if_pulled<true>(factor, power_of_two(lesser(V{}, term - peak) * kLog2E<T>));
        sum += weight;
        return weight;
      };
      map_planes(tile.ld, line, weigh, line, peaks_, factors_);
      row_sums[r] = sum_lanes(sum);
    }
    if (bias_gradient_) bias_gradient_.add(at_, tile.first_row, row_sums, tile.rows);
  }

 private:
  // Brings one float64 vector of running sums from their earlier peaks to the present ones, and adds a tile's.
  PK_INLINE void add_sums(int c, const T* earlier, const T* sums) {
    Vec<double> total = load(sums_ + c), carry = load(carries_ + c);
    const Vec<double> before = load_as_double(earlier), now = load_as_double(peaks_ + c);
    if (lane_mask(before != now)) {
      const Vec<double> shrink = exponential(keep(before != now, before - now));
      total *= shrink, carry *= shrink;
    }
    add_compensated(total, carry, load_as_double(sums));
    store(sums_ + c, total), store(carries_ + c, carry);
  }

  void add_bias(const Tile<T>& tile, T* plane) const {
    if (!bias_) return;
    T bias[kMaxSide];
    call_.batch.matrix(bias_, at_.entry).transposed().read(0, tile.first_row, tile.rows, bias);
    for (int r = 0; r < tile.rows; ++r) {
      T* line = plane + r * tile.ld;
      // A bias of -inf leaves out its point, even if that is NaN.
      if (bias[r] == -kInfinity<T>) std::fill_n(line, tile.ld, T(0));
      map_planes(tile.ld, line, [shift = bias[r]](V v) { return v + shift; }, line);
    }
  }

  const Call& call_;
  const Array& bias_;
  Totals<double>& bias_gradient_;
  Place at_{};
  Matrix result_{};
  T peaks_[kMaxSide], factors_[kMaxSide];
  double sums_[kMaxSide], carries_[kMaxSide];
};

}  // namespace

PK_REDUCTION(logsumexp, LogSumExp, "all", "sets");

}  // namespace pairkit
