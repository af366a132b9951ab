// log sum_j exp(log k_ij + bias_j), as a running maximum and a sum relative to it.
// The result has those two as its columns, the second as a logarithm: far in the tails their sum has too few
// digits to give backward its weights. The maximum counts as a constant.
#include "base/elementary.h"
#include "pairs/operation.h"
#include "pairs/reduce.h"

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
    T bias[kMaxSide];
    read_bias(tile, values, bias);
    for_groups<2>(0, tile.ld / (2 * kLanes<T>),
                  [&]<int Pairs>(int first) { add_columns<2 * Pairs>(tile, 2 * first * kLanes<T>, bias, values); });
  }

  void complete(const Tile<T>& tile, Place) override {
    for (int c = 0; c < tile.columns; ++c) sums_[c] = std::log(sums_[c]);
    result_.write(0, tile.first_column, tile.columns, peaks_);
    result_.write(1, tile.first_column, tile.columns, sums_);
  }

  bool needs_values() const override { return true; }

  void supply(const Tile<T>& tile, T* values, T* pull) override {
    T bias[kMaxSide];
    read_bias(tile, pull, bias);
    double row_sums[kMaxSide];
    for (int r = 0; r < tile.rows; ++r) {
      T* line = pull + r * tile.ld;
      const T* terms = bias[r] == -kInfinity<T> ? line : values + r * tile.ld;
      V sum{};
      for (int c = 0; c < tile.ld; c += 2 * kLanes<T>) {
        V below[2], shares[2] = {};
        PK_UNROLL
        for (int k = 0, at = c; k < 2; ++k, at += kLanes<T>)
          below[k] = lesser(V{}, (load(terms + at) + bias[r]) - load(peaks_ + at));
        add_exponentials(below, shares);
        PK_UNROLL
        for (int k = 0, at = c; k < 2; ++k, at += kLanes<T>) {
          const V factor = load(factors_ + at), weight = factor * if_pulled<true>(factor, shares[k]);
          store(line + at, weight), sum += weight;
        }
      }
      row_sums[r] = sum_lanes(sum);
    }
    if (bias_gradient_) bias_gradient_.add(at_, tile.first_row, row_sums, tile.rows);
  }

 private:
  // Several vectors at a time, as each is one chain of dependent steps.
  template <int Vectors>
  __attribute__((noinline)) void add_columns(const Tile<T>& tile, int c, const T* bias, T* values) {
    constexpr int lanes = kLanes<T>;
    const int rows = tile.rows, ld = tile.ld;
    T earlier[Vectors * lanes], sums[Vectors * lanes];
    V peak[Vectors], sum[Vectors] = {};
    PK_UNROLL
    for (int k = 0; k < Vectors; ++k) store(earlier + k * lanes, peak[k] = load(peaks_ + c + k * lanes));
    T* line = values + c;
    for (int r = 0; r < rows; ++r, line += ld) {
      PK_UNROLL
      for (int k = 0; k < Vectors; ++k) {
        const V term = load(line + k * lanes) + bias[r];
        store(line + k * lanes, term), peak[k] = greater(term, peak[k]);
      }
    }
    Bits<V> is_infinite{};
    PK_UNROLL
    for (int k = 0; k < Vectors; ++k) store(peaks_ + c + k * lanes, peak[k]), is_infinite |= peak[k] == kInfinity<T>;
    if (lane_mask(is_infinite)) measure_from_infinity(rows, ld, values + c, peak);
    for (line = values + c; line < values + rows * ld; line += ld) {
      V below[Vectors];
      PK_UNROLL
      for (int k = 0; k < Vectors; ++k) below[k] = load(line + k * lanes) - peak[k];
      add_exponentials(below, sum);
    }
    PK_UNROLL
    for (int k = 0; k < Vectors; ++k) store(sums + k * lanes, sum[k]);
    for (int i = 0; i < Vectors * lanes; i += kLanes<double>) add_sums(c + i, earlier + i, sums + i);
  }

  // An infinite term makes the result infinite through its peak alone. It subtracts the peaks, and leaves 0 for them.
  template <int Vectors>
  PK_INLINE static void measure_from_infinity(int rows, int ld, T* line, V (&peak)[Vectors]) {
    PK_UNROLL
    for (int k = 0; k < Vectors; ++k) {
      for (T* at = line + k * kLanes<T>; at < line + rows * ld; at += ld)
        store(at, keep(load(at) != kInfinity<T>, load(at) - peak[k]));
      peak[k] = V{};
    }
  }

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

  // A bias of -inf leaves out its point, even if that is NaN.
  void read_bias(const Tile<T>& tile, T* plane, T* bias) const {
    if (!bias_) return void(std::fill_n(bias, tile.rows, T(0)));
    call_.batch.matrix(bias_, at_.entry).transposed().read(0, tile.first_row, tile.rows, bias);
    for (int r = 0; r < tile.rows; ++r) {
      if (bias[r] == -kInfinity<T>) std::fill_n(plane + r * tile.ld, tile.ld, T(0));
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
