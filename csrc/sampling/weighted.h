// Weighted draws from each row of an array: the choice of algorithm, and of what the threads share.
#pragma once

#include "sampling/alias.h"

namespace pairkit::sampling {

// Weights are float32 or float64, with rows contiguous and not empty. Both return false, with the output
// unfinished, if some row cannot be drawn from.
bool draw_weighted(const Seed& seed, const Array& weights, int64_t count, bool replace, int64_t* out, Workers workers);
bool tabulate_alias(const Array& weights, AliasColumn* table, Workers workers);

// As draw_weighted, with the weights' logarithms, which may also be float16 or bfloat16.
bool draw_logits(const Seed& seed, const Array& logits, int64_t count, bool replace, int64_t* out, Workers workers);

}  // namespace pairkit::sampling
