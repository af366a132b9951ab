// A sink is the last stage of the pipeline: forward it takes each tile's values, and backward it says how
// much each pair matters. Each thread has its own.
#pragma once

#include <any>
#include <memory>
#include <mutex>

#include "base/team.h"
#include "pairs/collector.h"
#include "pairs/profile.h"

namespace pairkit {

// What the driver must know of a sink to plan the walk.
struct SinkTraits {
  enum class Output {
    kPerPair,    // written by the sink; tiles are independent
    kPerColumn,  // written by the sink at the end of a panel, so a panel's rows may not be split between
                 // threads
    kSummed,     // added to Outputs::result, by column
    kScalar,     // added to Outputs::scalar
    kMerged,     // by column; the sink merges what each span found, through Outputs::shared
  };
  Output output = Output::kPerPair;
  // x1 gives the columns and x2 the rows. Sums over x2 then stay within lanes and within one thread.
  bool transposed = false;
  bool uses_symmetry = true;
  // Backward must reproduce forward's values bit for bit, which rules out the guarded expansion.
  bool repeatable = false;
  // How often a point is paired with itself: 1 or 0.
  int diagonal = 1;
  Form form = Form::kValue;
  // If set, only pairs within the same run of rows count; these are the runs' bounds, from 0 to n.
  const Array* segments = nullptr;
  // Rows are met out of order, so that sorted points are not the sink's worst case.
  bool scatters = false;
  // If set, the tiles hold this measure in place of the call's.
  std::string_view screen = {};
  // What it spends on each pair, in multiply-adds, and holds for each column, in bytes, if those can be many.
  int64_t pair_work = 0, column_bytes = 0;
};

// Every sum of one call.
template <class T>
struct Outputs {
  Totals<T> x1, x2, weights, result;
  Totals<double> params, left, right, scalar;
  // Anything else that a sink's shards have in common, and its guard.
  std::any shared;
  std::mutex mutex;
  // For a sink with long steps of its own, between which Ctrl-C must get in.
  Team* team = nullptr;

  template <class Visit>
  void for_each(Visit visit) {
    for (Totals<T>* totals : {&x1, &x2, &weights, &result}) visit(*totals);
    for (Totals<double>* totals : {&params, &left, &right, &scalar}) visit(*totals);
  }
};

template <class T>
class Sink {
 public:
  virtual ~Sink() = default;

  // The tile has its columns in both; its rows are those of the panel's last tile in the second.
  virtual void begin_panel(const Tile<T>&, Place) {}
  virtual void end_panel(const Tile<T>&, Place) {}

  // Forward: where values may be written in place of a call to consume(), if anywhere.
  virtual Lines<T> destination(const Tile<T>&) { return {}; }

  // Adds to `tile.ahead` what will be touched for `rows` rows of this panel, from `first_row` on.
  virtual void announce(const Tile<T>&, int64_t /*first_row*/, int /*rows*/) {}

  // Forward. It may overwrite `values`.
  virtual void consume(const Tile<T>& tile, T* values) = 0;

  // Backward: fills `pull` with the derivative of the loss in each value. In a triangle that is the sum for
  // (i, j) and (j, i), on the diagonal too. `values` is null unless needs_values().
  virtual void supply(const Tile<T>& tile, T* values, T* pull) = 0;
  virtual bool needs_values() const { return false; }

  // Backward: reads the values from the stored result, if there is one.
  virtual bool recall(const Tile<T>&, T*) { return false; }
};

template <class T>
struct SinkKind {
  // Checks the operands' shapes as well.
  SinkTraits (*describe)(const Call&);
  std::unique_ptr<Sink<T>> (*make)(const Call&, Outputs<T>&);
};

template <class S, class T>
constexpr SinkKind<T> kind_of() {
  return {S::describe, [](const Call& call, Outputs<T>& outputs) -> std::unique_ptr<Sink<T>> {
            return std::make_unique<S>(call, outputs);
          }};
}

// One function per sink, defined in sinks/.
template <class T>
SinkKind<T> dense_sink();
template <class T>
SinkKind<T> condensed_sink();
template <class T>
SinkKind<T> packed_sink();
template <class T>
SinkKind<T> packed_update_sink();
template <class T>
SinkKind<T> matmul_sink();
template <class T>
SinkKind<T> logsumexp_sink();
template <class T>
SinkKind<T> contrast_sink();
template <class T>
SinkKind<T> nearest_sink();

#define PK_DEFINE_SINK(function, ...)  \
  template <class T>                   \
  SinkKind<T> function() {             \
    return kind_of<__VA_ARGS__, T>();  \
  }                                    \
  template SinkKind<float> function(); \
  template SinkKind<double> function()

template <class T>
SinkKind<T> find_sink(std::string_view name) {
  if (name == "dense") return dense_sink<T>();
  if (name == "condensed") return condensed_sink<T>();
  if (name == "packed") return packed_sink<T>();
  if (name == "packed_update") return packed_update_sink<T>();
  if (name == "matmul") return matmul_sink<T>();
  if (name == "logsumexp") return logsumexp_sink<T>();
  if (name == "contrast") return contrast_sink<T>();
  if (name == "nearest") return nearest_sink<T>();
  throw std::invalid_argument("unknown sink");
}

}  // namespace pairkit
