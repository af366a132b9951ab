// The search that walks a tree with a vector of nearby queries, and skips each box that lies beyond all their gates.
// A box's bound is the key of its nearest corner or face, by the same formula as a point's.
#include "pairs/search/finder.h"
#include "pairs/search/norms.h"

namespace pairkit {
namespace {

template <class T, class Norm>
class Descent : public Finder<T> {
  using V = Vec<T>;
  // Below this many leaves, a query loses little by starting on the wrong side.
  static constexpr int64_t kFewLeaves = 4;

 public:
  Descent(const Call& call, Walker& walker)
      : d_(call.d()), norm_(call.measure_traits.norm), walker_(walker), team_(call.team) {}

  Offers offers() const override { return Offers::kEstimates; }

  bool find(const Task<T>& task, const Region& panel, Selection<T>& selection) override {
    tree_ = &task.rows->tree, filter_ = &task.filter, selection_ = &selection, leaves_ = 0;
    for (int64_t k = 0; k < d_; ++k) scales_[k] = task.scales.data() ? task.scales.data()[k] : 1;
    for (first_ = 0; first_ < panel.columns() && tree_->root().leaves() > 0; first_ += kLanes<T>) {
      for (int64_t k = 0; k < d_; ++k) queries_[k] = load(task.queries->tree.feature(k) + panel.column_begin + first_);

      visit(tree_->root(), only(queries_[0] == queries_[0], V{}));
    }
    walker_.report(panel.columns() * kDescentWork);
    tally.in_leaves += leaves_ * kLeaf * kLanes<T>;
    return true;
  }

 private:
  // A bound of NaN passes no gate, so it takes its query out of a subtree.
  PK_INLINE static V only(Bits<V> lanes, V bounds) { return V(Bits<V>(bounds) | ~lanes); }
  PK_INLINE V gates() const { return load(selection_->gates() + first_); }
  PK_INLINE V scaled(V gap, int64_t k) const { return Norm::kScaled ? gap * scales_[k] : gap; }

  PK_INLINE void visit(const Node& node, V bounds) {
    Bits<V> lanes = bounds <= gates();
    if (const uint32_t row = filter_->standing_for(node); row != Filter::kVarious)
      lanes &= lanes_of<V>(selection_->admitted(first_, row));
    if (!lane_mask(lanes)) return;
    node.leaves() == 1 ? visit_leaf(node.begin * kLeaf, lanes)
                       : visit_children(node.number, node.begin, node.end, lanes);
  }

  __attribute__((noinline)) void visit_children(int64_t number, int64_t begin, int64_t end, Bits<V> lanes) {
    const Node node{number, begin, end}, children[] = {node.left(), node.right()};
    const T* boxes[] = {tree_->box(children[0]), tree_->box(children[1])};
    V bounds[2];
    const auto gap = [&](int i, int64_t k) __attribute__((always_inline)) {
      return scaled(gap_to_box(queries_[k], splat(boxes[i][2 * k]), splat(boxes[i][2 * k + 1])), k);
    };
    norm_(d_, gap, gates(), bounds);
    const auto votes = [&](int i) { return std::popcount(lane_mask((bounds[i] < bounds[1 - i]) & lanes)); };
    const int near = votes(1) > votes(0);
    // A query that has found nothing yet would search all of a subtree that is the wrong one for it, so it waits.
    Bits<V> waits{};
    if (node.leaves() > kFewLeaves) waits = (bounds[1 - near] < bounds[near]) & (gates() == kInfinity<T>)&lanes;
    visit(children[near], only(lanes & ~waits, bounds[near]));
    visit(children[1 - near], only(lanes, bounds[1 - near]));
    if (lane_mask(waits)) visit(children[near], only(waits, bounds[near]));
  }

  __attribute__((noinline)) void visit_leaf(int64_t begin, Bits<V> lanes) {
    constexpr int kGroup = 8;
    // A query may meet every leaf, which its reported work does not show.
    if (++leaves_ % 2048 == 0) team_.advance(0);
    const T* points = tree_->feature(0) + begin;
    const int64_t stride = tree_->stride();
    const V gate = only(lanes, gates());
    V keys[kLeaf];
    int passed[kLeaf + 1], count = 0;
    for (int first = 0; first < kLeaf; first += kGroup) {
      V group[kGroup];
      const auto gap = [&](int i, int64_t k) __attribute__((always_inline)) {
        return scaled(queries_[k] - points[k * stride + first + i], k);
      };
      norm_(d_, gap, gate, group);
      PK_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        keys[first + i] = group[i], passed[count] = first + i;
        count += lane_mask(group[i] <= gate) != 0;
      }
    }
    const uint32_t* numbers = tree_->numbers() + begin;
    for (const int i : std::span(passed, count)) selection_->offer(first_, only(lanes, keys[i]), numbers[i]);
  }

  const int64_t d_;
  const Norm norm_;
  Walker& walker_;
  Team& team_;
  const Tree<T>* tree_ = nullptr;
  const Filter* filter_ = nullptr;
  Selection<T>* selection_ = nullptr;
  int first_ = 0;  // the vector's first column
  int64_t leaves_ = 0;
  V queries_[kWidestTree];
  T scales_[kWidestTree];
};

}  // namespace

template <class T>
FinderPointer<T> make_descent(const Operation<T>& call, Walker& walker) {
  return with_norm<T>(
      call, [&]<class Norm>() -> FinderPointer<T> { return std::make_unique<Descent<T, Norm>>(call, walker); });
}

template FinderPointer<float> make_descent(const Operation<float>&, Walker&);
template FinderPointer<double> make_descent(const Operation<double>&, Walker&);

}  // namespace pairkit
