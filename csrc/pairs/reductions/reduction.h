// A reduction is the last stage of the pipeline: forward it takes each tile's values, and backward it says how
// much each pair matters. Each shard has its own, and they share one record.
#pragma once

#include <memory>
#include <vector>

#include "pairs/call.h"
#include "pairs/table.h"
#include "pairs/tile.h"

namespace pairkit {

template <class T>
struct Operation;

// Pairs that were picked one by one, by their numbers in the pair set's own order, which runs through the batch.
struct Picks {
  int64_t first;
  int count;
  const int64_t* numbers = nullptr;  // null if they are consecutive
};

// A subclass has a nested `Record`, and is made from that and the operation.
template <class T>
class Reduction {
 public:
  virtual ~Reduction() = default;

  // The tile has its columns in both; its rows are those of the panel's last tile in the second.
  virtual void begin_panel(const Tile<T>&, Place) {}
  virtual void end_panel(const Tile<T>&, Place) {}

  // Forward: where values may be written in place of a call to consume(), if anywhere.
  virtual Lines<T> destination(const Tile<T>&) { return {}; }

  // Adds to `tile.ahead` what will be touched for `rows` rows of this panel, from `first_row` on.
  virtual void announce(const Tile<T>&, int64_t /*first_row*/, int /*rows*/) {}

  // Forward. It may overwrite `values`.
  virtual void consume(const Tile<T>& tile, T* values) = 0;

  // Forward, for an output by query: the panel's queries have met all their rows.
  virtual void complete(const Tile<T>&, Place) {}

  // Backward: fills `pull` with the derivative of the loss in each value. In a triangle that is the sum for
  // (i, j) and (j, i), on the diagonal too. `values` is null unless needs_values().
  virtual void supply(const Tile<T>&, T* /*values*/, T* /*pull*/) { refuse("the reduction has no derivative"); }
  virtual bool needs_values() const { return false; }

  // Backward: reads the values from the stored result, if there is one.
  virtual bool recall(const Tile<T>&, T*) { return false; }

  // In place of consume() and supply(), for the pair sets that pick their pairs.
  virtual void consume_picked(const Picks&, const T* /*values*/) { refuse("the reduction takes only tiles"); }
  virtual void supply_picked(const Picks&, T* /*pull*/) { refuse("the reduction takes only tiles"); }
};

// A subclass is made from Python's record and the call. It reads its fields, checks the shapes, names its sums and
// sets the traits.
template <class T>
struct ReductionRecord {
  virtual ~ReductionRecord() = default;

  // For one shard.
  std::unique_ptr<Reduction<T>> start(const Operation<T>& operation) { return make(*this, operation); }

  ReductionTraits traits;
  std::unique_ptr<Reduction<T>> (*make)(ReductionRecord&, const Operation<T>&) = nullptr;
};

template <class T>
using ReductionReader = std::unique_ptr<ReductionRecord<T>> (*)(const Fields&, Call&);

struct ReductionKind {
  static constexpr const char* kFamily = "reduction";

  std::string_view name;
  std::vector<std::string_view> pair_sets;
  // It looks for the least values of a distance, and has no derivative. It walks the pairs itself, and has no `make`.
  bool searches;
  PerType<ReductionReader> read;
};

template <class T, class R>
std::unique_ptr<ReductionRecord<T>> read_reduction(const Fields& fields, Call& call) {
  auto record = std::make_unique<typename R::Record>(fields, call);
  record->make = [](ReductionRecord<T>& own, const Operation<T>& operation) -> std::unique_ptr<Reduction<T>> {
    return std::make_unique<R>(static_cast<typename R::Record&>(own), operation);
  };
  return record;
}

// Lists a class template R<T>, with the names of the pair sets that it takes.
#define PK_REDUCTION(name, R, ...)                                \
  extern const bool reduction_##name = Table<ReductionKind>::add( \
      {#name, {__VA_ARGS__}, false, {read_reduction<float, R<float>>, read_reduction<double, R<double>>}})

}  // namespace pairkit
