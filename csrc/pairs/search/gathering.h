// Gathers consecutive small sets into spans: few enough to cost little to deal, and enough to keep the shards even.
#pragma once

#include "base/simd.h"

namespace pairkit {

class Gathering {
 public:
  Gathering(double total_cost, int64_t shards) : total_cost_(total_cost), shards_(double(shards)) {}

  // Takes the next set. If it starts no span, it joins the last.
  bool starts_span(double cost) {
    const bool starts = gathered_ * kSpansPerShard * shards_ > total_cost_;
    gathered_ = starts ? cost : gathered_ + cost;
    return starts;
  }

  void end_span() { gathered_ = kInfinity<double>; }

 private:
  static constexpr int kSpansPerShard = 32;

  const double total_cost_, shards_;
  double gathered_ = kInfinity<double>;
};

}  // namespace pairkit
