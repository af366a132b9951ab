// The sum behind every MMD: sum_ij a_i a_j (within_j if i and j are in one group, else -1) (k_ij - k(0)).
// The terms nearly cancel, so they are weighed and summed in float64. Over sets, there is a sum for each.
#include "pairs/operation.h"

namespace pairkit {
namespace {

template <class T>
class Contrast : public Reduction<T> {
  using Wide = Vec<double>;
  struct Member {
    double weight, within, group;
  };

 public:
  struct Record : ReductionRecord<T> {
    Array members;  // (n, 3): a Member for each point
    Totals<double> result, members_gradient;
    std::span<const Region> sets;  // with a line of the result each

    Record(const Fields& fields, Call& call) : members(fields.tensor("members")), sets(call.pairs->sets()) {
      call.include(members, call.n(), 3);
      require(members.dtype == Dtype::kFloat64 && members.stride(-2) == 3 && members.stride(-1) == 1,
              "members must be packed float64");
      call.expect_result(std::max<int64_t>(std::ssize(sets), 1), 1);
      call.sum_result(result, Side::kNeither);
      call.sum_result_in_backward(result);
      call.sum_gradient(members_gradient, "members", members, Side::kBoth);
      this->traits = {.output = ReductionTraits::Output::kSummed, .form = Form::kCentred};
    }
  };

  Contrast(Record& record, const Call& call)
      : record_(record), call_(call), diagonal_share_(call.pairs->has_diagonal() ? 0.5 : 0) {}

  void begin_panel(const Tile<T>& tile, Place at) override {
    at_ = at;
    line_ = std::ranges::upper_bound(record_.sets, tile.first_column, {}, &Region::row_end) - record_.sets.begin();
    members_ = reinterpret_cast<const Member*>(call_.batch.matrix(record_.members, at.entry).data);
    weighed_group_ = std::numeric_limits<double>::quiet_NaN();
    total_ = carry_ = Wide{};
    if (call_.backward()) call_.batch.matrix(call_.upstream, at.entry).read(line_, 0, 1, &upstream_);
  }

  void consume(const Tile<T>& tile, T* values) override {
    trim(tile, values);
    add_up(tile, values);
  }

  void end_panel(const Tile<T>&, Place at) override {
    const double sum = sum_lanes(total_);
    if (record_.result) record_.result.add(at, line_, &sum, 1);
  }

  bool needs_values() const override { return record_.members_gradient || record_.result; }

  void supply(const Tile<T>& tile, T* values, T* pull) override {
    for (int r = 0; r < tile.rows; ++r) {
      const T factor = T(2 * upstream_ * weigh_columns(tile, r).weight);
      map_planes(tile.ld, pull + r * tile.ld, [=](Vec<T> weight) { return weight * factor; }, weights_);
    }
    if (needs_values()) trim(tile, values);
    if (record_.result) add_up(tile, values);
    if (record_.members_gradient && upstream_ != 0) differentiate_members(tile, values);
  }

 private:
  void trim(const Tile<T>& tile, T* values) const { tile.trim(values, diagonal_share_); }

  void add_up(const Tile<T>& tile, const T* values) {
    constexpr int lanes = kLanes<double>;
    for (int r = 0; r < tile.rows; ++r) {
      const Member& row = weigh_columns(tile, r);
      const T* line = values + r * tile.ld;
      Wide even{}, odd{};
      for (int c = 0; c < tile.ld; c += 2 * lanes) {
        even = mul_add(load(wide_weights_ + c), load_as_double(line + c), even);
        odd = mul_add(load(wide_weights_ + c + lanes), load_as_double(line + c + lanes), odd);
      }
      add_compensated(total_, carry_, (even + odd) * (2 * row.weight));
    }
  }

  // Sets the columns' weights as line r sees them. Groups come in runs, so they seldom change.
  const Member& weigh_columns(const Tile<T>& tile, int r) {
    const Member &row = members_[tile.first_row + r], *columns = members_ + tile.first_column;
    if (row.group == weighed_group_) return row;
    weighed_group_ = row.group;
    for (int c = 0; c < tile.ld; ++c) {
      wide_weights_[c] =
          c >= tile.columns ? 0 : columns[c].weight * (columns[c].group == row.group ? columns[c].within : -1);
      weights_[c] = T(wide_weights_[c]);
    }
    return row;
  }

  void differentiate_members(const Tile<T>& tile, const T* values) {
    const Member *rows = members_ + tile.first_row, *columns = members_ + tile.first_column;
    double* by_row = gradients_.zeroed(3 * (tile.rows + tile.columns));
    double* by_column = by_row + 3 * tile.rows;
    for (int r = 0; r < tile.rows; ++r) {
      double sum = 0;
      for (int c = 0; c < tile.columns; ++c) {
        const bool together = columns[c].group == rows[r].group;
        const double value = 2 * upstream_ * values[r * tile.ld + c], sign = together ? columns[c].within : -1;
        sum += value * sign * columns[c].weight;
        by_column[3 * c] += value * sign * rows[r].weight;
        if (together) by_column[3 * c + 1] += value * rows[r].weight * columns[c].weight;
      }
      by_row[3 * r] = sum;
    }
    record_.members_gradient.add(at_, 3 * tile.first_row, by_row, 3 * tile.rows);
    record_.members_gradient.add(at_, 3 * tile.first_column, by_column, 3 * tile.columns);
  }

  Record& record_;
  const Call& call_;
  const T diagonal_share_;
  Place at_{};
  int64_t line_ = 0;
  const Member* members_ = nullptr;
  double upstream_ = 0, weighed_group_ = 0;
  Wide total_{}, carry_{};
  double wide_weights_[kMaxSide];
  T weights_[kMaxSide];
  Buffer<double> gradients_;
};

}  // namespace

PK_REDUCTION(contrast, Contrast, "triangle", "segments");
PK_REDUCTION(contrasts, Contrast, "set_triangles");

}  // namespace pairkit
