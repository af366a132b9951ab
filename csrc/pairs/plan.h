// Everything that is decided before a call starts: its tiles, who walks which, and how its sums are kept.
#pragma once

#include <vector>

#include "pairs/call.h"
#include "pairs/tile.h"

namespace pairkit {

// About the number of multiply-adds.
constexpr int64_t tile_work(int64_t pairs, int64_t d) { return pairs * (d + 8); }

// Less work than this takes about as long as waking the other threads.
inline constexpr double kSerialWork = 4e5;
// A pair that reuses neither of its points costs this many tiled ones.
inline constexpr double kPickedCost = 4;
// Work between two looks at Ctrl-C.
inline constexpr int64_t kWorkPerPoll = 1 << 21;

// A rectangle of one batch entry's pairs.
struct Region {
  int64_t row_begin, row_end, column_begin, column_end;

  int64_t rows() const { return row_end - row_begin; }
  int64_t columns() const { return column_end - column_begin; }
  bool is_empty() const { return rows() == 0 || columns() == 0; }
  Region transposed() const { return {column_begin, column_end, row_begin, row_end}; }
};

// A region that one shard walks, panel by panel.
struct Span : Region {
  static constexpr int kAnyShard = -1;

  int round = 0;          // one ends before the next starts
  int shard = kAnyShard;  // either all spans have one, or there is a single round
  int width = 0;          // of its panels
};

struct Plan {
  // The pair set chooses the tiles.
  Layout layout;
  bool transposed = false;       // x1 gives the columns and x2 the rows
  bool triangle = false;         // only pairs with row <= column are walked
  bool expand = false;           // tiles suit the guarded expansion
  bool expand_gradient = false;  // in the gradient's sums too
  int height = 1, width = 1;     // of a tile, at most
  int gathered_rows = 0;         // of the tiles whose expanded gradients are taken together, at most
  int64_t depth = 1;             // batch entries that are walked as one, at most
  const char* method = nullptr;  // of a search
  bool divisible = true;         // shards can share a batch entry
  double entry_work = 0;         // in the units of tile_work()
  double entry_cost = 0;         // the same, with all that an entry costs besides
  int64_t work_per_poll = kWorkPerPoll;
  int64_t scratch = 0;            // about the most bytes that a shard's tiles take in backward
  int64_t reduction_scratch = 0;  // and that its reduction takes in forward
  // The bytes of a sum whose copies cost less than rounds do. With its carries a copy takes twice as many.
  int64_t small_sum = 1 << 20;

  // make_plan() deals the batch.
  int shards = 1;
  bool by_entry = true;  // each shard takes whole entries; otherwise they share each entry's spans
  int64_t lot = 1;       // entries that are taken at a time
  // If there are any, entries are dealt in blocks of these dimensions of the batch, and not in lots.
  std::vector<int> owned_dims;

  // The pair set cuts each entry.
  std::vector<Span> spans;                       // in order of round
  bool owns_rows = false, owns_columns = false;  // within a round, no two shards meet the same one
  bool rows_once = false, columns_once = false;  // each adds to its sum just once in an entry
  bool points_once = false;                      // so does a point that is both a row and a column

  // For each of the call's sums.
  std::vector<Keeping> keeping;
  // The bits depend on which shard does what, so none may take work as it comes free.
  bool ordered = false;

  // Whether a sum holds all entries at once, and not one after another.
  bool keeps_whole(const Sum& sum) const { return sum.shared || depth > 1; }
  int64_t summed_at_once(const Sum& sum) const {
    return keeps_whole(sum) ? sum.out.elements() : sum.out.size(-2) * sum.out.size(-1);
  }
};

// What the sums that are too large to copy ask of the spans.
struct Claims {
  enum Claim {
    kNone,
    kUnlessOnce,  // an owner for each, unless they add only once
    kAlways,
  };
  Claim rows = kNone, columns = kNone;
  // Row i and column i add to the same place.
  bool together = false;
};

// Whether equal pieces of work keep the shards about equally busy.
constexpr bool deals_evenly(int64_t pieces, int shards) { return pieces % shards == 0 || pieces >= 4 * shards; }

Plan make_plan(const Call& call);

}  // namespace pairkit
