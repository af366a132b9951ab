// Both sides are cut into runs of rows, and each run of x1 meets the same run of x2.
#include "pairs/pairsets/tiled.h"

namespace pairkit {
namespace {

class Sets : public Tiled {
 public:
  static constexpr Takes kTakes{};

  Sets(const Fields& fields, Call& call) {
    const Array cuts = fields.tensor("cuts");
    require(cuts.dims >= 2 && cuts.dtype == Dtype::kInt64 && cuts.elements() == 2 * cuts.size(-2),
            "the cuts of sets must be two columns of int64, with no batch");
    call.include(cuts, cuts.size(-2), 2);
    const Matrix lines = call.batch.matrix(cuts, 0);
    const auto cut = [&](int64_t set, int side) { return *reinterpret_cast<const int64_t*>(lines.at(set, side)); };
    require(cut(0, 0) == 0 && cut(0, 1) == 0, "the cuts of sets must start at 0");
    const int64_t count = set_count_ = cuts.size(-2) - 1;
    regions_.reserve(count + 1);
    for (int64_t set = 0; set < count; ++set) {
      const Region& region = regions_.emplace_back(Region{cut(set, 0), cut(set + 1, 0), cut(set, 1), cut(set + 1, 1)});
      require(region.row_begin <= region.row_end && region.row_end <= call.n() &&
                  region.column_begin <= region.column_end && region.column_end <= call.m(),
              "the cuts of sets must rise, and stay within the points");
      require(!call.one_set() || region.row_end == region.column_end, "one set must be cut alike on both sides");
    }
    regions_.push_back({cut(count, 0), call.n(), call.m(), call.m()});
  }

 private:
  bool is_triangle(const Call& call) const override { return call.one_set() && call.reduction_traits.uses_symmetry; }
};

class SetTriangles : public Sets {
 public:
  static constexpr Takes kTakes{.two_sets = false};

  SetTriangles(const Fields& fields, Call& call) : Sets(fields, call), diagonal_(fields.flag("diagonal")) {}

  bool has_diagonal() const override { return diagonal_; }

 private:
  bool is_triangle(const Call&) const override { return true; }

  bool diagonal_;
};

}  // namespace

PK_PAIR_SET(sets, Sets);
PK_PAIR_SET(set_triangles, SetTriangles);

}  // namespace pairkit
