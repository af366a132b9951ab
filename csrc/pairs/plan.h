// Decides how a call is cut into tiles, and how those are dealt to threads.
#pragma once

#include <vector>

#include "pairs/sink.h"

namespace pairkit {

// A rectangle of one batch entry's pairs that one shard walks, panel by panel.
struct Span {
  int64_t row_begin, row_end, column_begin, column_end;
};

struct Plan {
  Layout layout;
  bool triangle;
  bool expand;           // use the guarded expansion
  bool expand_gradient;  // in the gradient's sums too
  int height, width;     // of a tile
  int shards;
  bool by_entry;  // each shard takes whole batch entries; otherwise they share each entry's spans
  std::vector<Span> spans;
  bool one_panel;         // each row meets only one panel
  bool whole_panels;      // each panel meets all its rows in one span
  double entry_work;      // in the units of tile_work()
  int64_t work_per_poll;  // less than kWorkPerPoll where the profile or the sink outweighs the measure
};

// About the number of multiply-adds.
constexpr int64_t tile_work(int64_t pairs, int64_t d) { return pairs * (d + 8); }

// Less work than this takes about as long as waking the other threads.
inline constexpr double kSerialWork = 4e5;
// Work between two looks at Ctrl-C.
inline constexpr int64_t kWorkPerPoll = 1 << 21;

template <class T>
Plan make_plan(const Call& call, const SinkTraits& sink, int threads);

}  // namespace pairkit
