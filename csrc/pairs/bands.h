// The rows of a span, a tile at a time.
#pragma once

#include <algorithm>
#include <numeric>

#include "base/array.h"

namespace pairkit {

struct Band {
  int64_t first = 0;
  int rows = 0;
};

class Bands {
 public:
  // If `run` is not 0, runs of so many bands are met out of order, so that sorted points are no search's worst case.
  Bands(int64_t begin, int64_t end, int height, int64_t run = 0)
      : begin_(begin), end_(end), length_(run ? run * height : end - begin), first_(begin), height_(height) {
    if (run == 0 || begin >= end) return;
    left_ = runs_ = ceil_div(end - begin, length_);
    // Such steps visit each run once, and spread evenly from the start.
    step_ = int64_t(0.618 * double(runs_));
    while (std::gcd(step_, runs_) != 1) ++step_;
  }

  explicit operator bool() const { return left_ > 0 && begin_ < end_; }
  // It has no rows after the last.
  Band next() const { return left_ > 0 ? Band{first_, int(std::min<int64_t>(height_, end_ - first_))} : Band{}; }
  Band take() {
    const Band band = next();
    first_ += height_;
    if (first_ >= std::min(begin_ + (run_ + 1) * length_, end_)) {
      run_ += step_ - (run_ + step_ < runs_ ? 0 : runs_);
      first_ = begin_ + run_ * length_, --left_;
    }
    return band;
  }

 private:
  int64_t begin_, end_, length_, first_, runs_ = 1, left_ = 1, step_ = 0, run_ = 0;
  int height_;
};

}  // namespace pairkit
