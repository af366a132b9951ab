// A reduction that stores the pairs in the pair set's own order, and so takes picked ones too.
#pragma once

#include "pairs/flat.h"
#include "pairs/reductions/reduction.h"

namespace pairkit {

template <class T>
class InOrder : public Reduction<T> {
 public:
  void consume_picked(const Picks& picks, const T* values) override {
    const Matrix flat{call_.result.data, call_.result.dtype, 0, 1};
    if (!picks.numbers) return flat.write(0, picks.first, picks.count, values);
    for (int c = 0; c < picks.count; ++c) flat.write(0, picks.numbers[c], 1, values + c);
  }

  void supply_picked(const Picks& picks, T* pull) override {
    if (!picks.numbers) return flat_upstream_.read(picks.first, picks.count, pull);
    flat_upstream_.gather(picks.numbers, picks.count, pull);
  }

 protected:
  explicit InOrder(const Call& call) : call_(call), flat_upstream_(call.upstream) {}

  const Call& call_;

 private:
  Flat flat_upstream_;
};

}  // namespace pairkit
