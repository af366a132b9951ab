// What measures and reductions declare about themselves, so that no other file has to know them by name.
#pragma once

#include <cstdint>

namespace pairkit {

// What a measure takes of each point.
enum class Reading {
  kValues,
  kDirections,  // the point over its length
  kTruths,      // a bit for each feature: whether it is not 0
  kBytes,       // eight bits for each feature
};

struct MeasureTraits {
  Reading reading = Reading::kValues;
  // One for each factor of a product.
  int planes = 1;
  // It depends on x - y alone.
  bool is_stationary = false;
  // It takes Layout::kStacked, as any measure does that reads the points only through its cores.
  bool stacks = false;
  // Narrow tiles are finished in registers, by reduce_fused(), and give (x, y) and (y, x) the same bits.
  bool fuses = false;
  // Wide tiles may take the guarded expansion.
  bool expands = false;
  // It stores the sums of the columns, which then need not be zeroed first.
  bool overwrites_columns = false;
  // By how much its formula magnifies the rounding of its sums.
  double error_gain = 1;
  // Values below this are given as 0.
  double floor = 0;

  // What lets a search skip pairs. Without weights, a pair has the same bits in any tile:
  bool is_exact = false;
  // If this p is not 0, its key is the p-norm of x - y, or for p = 2 the square:
  double norm = 0;
  // It is -x.y, whose error is relative to the lengths:
  bool is_product = false;
};

// Of a kernel's values.
enum class Form {
  kValue,    // k
  kCentred,  // k - k(0) for a decaying term, without cancellation; k for the others
  kLog,      // log k, for decaying terms only
};

struct ReductionTraits {
  // What forward gives. A query is a column of the tiles.
  enum class Output {
    kPerPair,   // stored by the reduction; tiles are independent
    kPerQuery,  // stored once a query is complete, which one span must see to
    kMerged,    // the same, but several spans may each set aside a part of a query
    kSummed,    // added to a Sum
  };
  Output output = Output::kPerPair;
  // x1 gives the columns and x2 the rows. Sums over x2 then stay within lanes and within one thread.
  bool transposed = false;
  // Over all pairs of one set, it makes (j, i) from (i, j), and so needs only a triangle.
  bool uses_symmetry = true;
  // It stores the pairs in their own order, and has consume_picked() and supply_picked().
  bool takes_picks = false;
  // Backward must reproduce forward's values bit for bit, which rules out the guarded expansion.
  bool repeatable = false;
  Form form = Form::kValue;
  // The numbers that it works on for each pair, and the bytes that it holds for each column, if those can be many.
  int64_t pair_work = 0, column_bytes = 0;

  bool is_by_query() const { return output == Output::kPerQuery || output == Output::kMerged; }
};

}  // namespace pairkit
