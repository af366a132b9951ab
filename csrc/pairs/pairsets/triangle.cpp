// The pairs i < j, or i <= j, within one set or within each of its runs of rows.
#include "pairs/pairsets/tiled.h"

namespace pairkit {
namespace {

class Triangle : public Tiled {
 public:
  static constexpr Takes kTakes{.two_sets = false};

  Triangle(const Fields& fields, Call&) : diagonal_(fields.flag("diagonal")) {}

  bool has_diagonal() const override { return diagonal_; }

 private:
  bool is_triangle(const Call&) const override { return true; }

  bool diagonal_;
};

class Segments : public Triangle {
 public:
  Segments(const Fields& fields, Call& call) : Triangle(fields, call) {
    const Array bounds = fields.tensor("bounds");
    require(bounds.dims >= 2 && bounds.dtype == Dtype::kInt64 && bounds.contiguous() &&
                bounds.elements() == bounds.size(-2),
            "the bounds of segments must be one packed column of int64");
    call.include(bounds);
    for (const int64_t* bound = bounds.as<int64_t>(); bound + 1 < bounds.as<int64_t>() + bounds.elements(); ++bound) {
      require(0 <= bound[0] && bound[0] <= bound[1] && bound[1] <= call.n(),
              "the bounds of segments must rise from 0 to n");
      if (bound[0] < bound[1]) regions_.push_back({bound[0], bound[1], bound[0], bound[1]});
    }
    if (regions_.empty()) regions_.push_back({});
  }
};

}  // namespace

PK_PAIR_SET(triangle, Triangle);
PK_PAIR_SET(segments, Segments);

}  // namespace pairkit
