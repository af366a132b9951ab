// A profile is the middle stage of the pipeline: it turns a measure's values into a kernel's. Each shard has its own.
#pragma once

#include <memory>

#include "pairs/tile.h"
#include "pairs/totals.h"

namespace pairkit {

template <class T>
struct Operation;

template <class T>
class Profile {
 public:
  virtual ~Profile() = default;

  // One row per term: scale, rate and shape.
  virtual void load(const Matrix& params) = 0;

  // The plane of the kernel's values, or of the measure's if there is no kernel.
  virtual T* values(const Tile<T>& tile, T* measured) = 0;
  // The same, but it may overwrite the measure's, which keeps a tile within L1.
  virtual T* replace(const Tile<T>& tile, T* measured) = 0;
  // The same, straight to the result.
  virtual void write(const Tile<T>& tile, T* measured, const Lines<T>& to) = 0;

  // Turns `pull`, the derivative of the loss in the kernel, into that in the measure, and adds to the gradient of the
  // parameters. In Form::kLog, `kernel` is what values() has just given.
  virtual T* pull_back(Tile<T>& tile, T* measured, const T* kernel, T* pull, Totals<double>& params_gradient,
                       Place at) = 0;
};

template <class T>
std::unique_ptr<Profile<T>> profile_of(const Operation<T>& operation);

}  // namespace pairkit
