// The pair sets that are made of rectangles, in which a tile is some rows against a panel of columns.
#pragma once

#include "pairs/pairsets/pairset.h"

namespace pairkit {

class Tiled : public PairSet {
 public:
  void choose_tiles(const Call& call, Plan& plan) const override;
  void cut(const Call& call, const Claims& claims, Plan& plan) const override;

  std::unique_ptr<Walker> walker(Operation<float>& operation, Scheduler& scheduler) const override;
  std::unique_ptr<Walker> walker(Operation<double>& operation, Scheduler& scheduler) const override;

 protected:
  // Whether only the pairs with row <= column are walked.
  virtual bool is_triangle(const Call& call) const = 0;
};

}  // namespace pairkit
