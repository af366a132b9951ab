// From Python's records to the finished work, for both ways into the module.
#pragma once

#include <optional>

#include "base/python.h"
#include "pairs/operation.h"

namespace pairkit {

// An operation with its plan and its walkers. It may run again, on other memory of the same layout.
class Computation {
 public:
  // Reads the operation, in the type that its points ask for.
  Computation(const Fields& fields, const Arguments& arguments) {
    const bool is_wide = arguments.x1.dtype == Dtype::kFloat64 || arguments.second.dtype == Dtype::kFloat64;
    is_wide ? void(wide_.emplace(fields, arguments)) : void(narrow_.emplace(fields, arguments));
    plan_ = make_plan(call());
  }
  Computation(const Computation&) = delete;

  Call& call() { return wide_ ? static_cast<Call&>(*wide_) : *narrow_; }
  const Plan& plan() const { return plan_; }

  void run() {
    // The shortest calls would notice giving up the GIL, and nobody notices that they keep it.
    const double polls = plan_.entry_cost * call().batch.entries() / std::max<int64_t>(plan_.work_per_poll, 1);
    std::optional<nb::gil_scoped_release> released;
    if (polls > 0.01) released.emplace();
    if (!scheduler_) wide_ ? schedule(*wide_) : schedule(*narrow_);
    scheduler_->run();
  }

 private:
  template <class T>
  void schedule(Operation<T>& operation) {
    scheduler_.emplace(operation, plan_,
                       [&](Scheduler& scheduler) { return operation.pairs->walker(operation, scheduler); });
  }

  std::optional<Operation<float>> narrow_;
  std::optional<Operation<double>> wide_;
  Plan plan_;
  std::optional<Scheduler> scheduler_;
};

}  // namespace pairkit
