// The search of a tree within a radius. No gate falls, so the order does not matter: a few nearby queries list the
// leaves that they may reach, and each then meets those a vector of rows at a time, and writes its own line.
#include "pairs/reduce.h"
#include "pairs/search/finder.h"
#include "pairs/search/norms.h"

namespace pairkit {
namespace {

// If the width D is not 0, the norm is the plain sum of squares, and the keys are those that the measure finishes.
template <class T, class Norm, int D>
class Reach : public Finder<T> {
  using V = Vec<T>;
  static constexpr int kWays = kLanes<T>, kMostGrouped = 32;
  // A group that reaches more leaves than this is too scattered, unless its queries each reach a fair part of them.
  static constexpr int64_t kFewLeaves = 96;

 public:
  Reach(const Operation<T>& call, const Search& search, Walker& walker)
      : call_(call),
        d_(call.d()),
        // Past this, a search for the k nearest would have skipped most of the leaves.
        most_leaves_(kFewLeaves + 4 * search.k),
        norm_(call.measure_traits.norm),
        walker_(walker),
        paired_(call, *call.measure),
        catches_(call, search),
        descent_(make_descent(call, walker)) {}

  Offers offers() const override { return Offers::kEstimates; }

  bool find(const Task<T>& task, const Region& panel, Selection<T>& selection) override {
    task_ = &task, selection_ = &selection, first_ = panel.column_begin, met_ = 0;
    paired_.load_entry(task.entry, {task.window.column_begin, task.window.row_begin});
    catches_.begin(task);
    for (int64_t k = 0; k < d(); ++k) scales_[k] = task.scales.data() ? task.scales.data()[k] : 1;
    // The rest hold NaN.
    const int columns = int(std::clamp<int64_t>(task.queries->tree.count() - first_, 0, panel.columns()));
    for (int c = 0; c < columns && task.rows->tree.count() > 0;) {
      const int count = std::min(grouped_ - c % grouped_, columns - c);
      const int64_t most = std::min(kFewLeaves + 4 * usual_, most_leaves_);
      if (!list_leaves(c, count, count == 1 ? most_leaves_ : most)) {
        if (count == 1) return descent_->find(task, panel, selection);
        grouped_ = int(std::bit_ceil(unsigned(count))) / 2;
        continue;
      }
      const int64_t before = met_;
      for (const int end = c + count; c < end; ++c) search(c);
      usual_ = (met_ - before) / count;
      if (2 * std::ssize(leaves_) < most) grouped_ = std::min(2 * grouped_, kMostGrouped);
    }
    walker_.report(panel.columns() * kDescentWork);
    tally.in_leaves += met_ * kLeaf;
    return true;
  }

 private:
  int64_t d() const { return D ? D : d_; }
  PK_INLINE V scaled(V gap, int64_t k) const { return Norm::kScaled ? gap * scales_[k] : gap; }

  // Those that overlap the queries' box, widened by the most that one feature may differ. False if they are too many.
  bool list_leaves(int first, int count, int64_t most) {
    const T gate = *std::max_element(selection_->gates() + first, selection_->gates() + first + count);
    const T reach = call_.measure_traits.norm == 2 ? std::sqrt(gate) : gate;
    T low[kWidestTree], high[kWidestTree];
    for (int64_t k = 0; k < d(); ++k) {
      const T* own = task_->queries->tree.feature(k) + first_ + first;
      low[k] = high[k] = own[0];
      for (int i = 1; i < count; ++i) low[k] = std::min(low[k], own[i]), high[k] = std::max(high[k], own[i]);
      low[k] -= reach / scales_[k], high[k] += reach / scales_[k];
    }
    const Tree<T>& tree = task_->rows->tree;
    const auto overlaps = [&](const Node& node) {
      const T* box = tree.box(node);
      bool is_apart = false;
      for (int64_t k = 0; k < d(); ++k) is_apart |= (box[2 * k] > high[k]) | (box[2 * k + 1] < low[k]);
      return !is_apart;
    };
    // Level by level, so that no test waits for another. They are noted without a branch, as few could be predicted.
    const int64_t room = std::min(2 * most, tree.root().leaves()) + 1;
    Node *level = nodes_.reserve(2 * room), *next = level + room;
    int64_t found = 1;
    level[0] = tree.root();
    for (int64_t widest = tree.root().leaves(); widest > 1; widest = (widest + 1) / 2, std::swap(level, next)) {
      for (const Node& node : std::span(level, std::exchange(found, 0))) {
        if (node.leaves() == 1) {
          next[found++] = node;
          continue;
        }
        next[found] = node.left(), found += overlaps(node.left());
        next[found] = node.right(), found += overlaps(node.right());
      }
      if (found > most) return false;
    }
    leaves_ = {level, size_t(found)};
    turn_boxes();
    return true;
  }

  // Side j of leaf i goes to [(i / kWays * 2 d + j) * kWays + i % kWays].
  void turn_boxes() {
    const int64_t count = std::ssize(leaves_), room = round_up(count, kWays);
    T* sides = sides_.reserve(room * 2 * d());
    int32_t* begins = begins_.reserve(room + kLanes<int32_t>);
    for (int64_t i = 0; i < room; ++i) {
      const Node& leaf = leaves_[std::min(i, count - 1)];
      const T* box = task_->rows->tree.box(leaf);
      for (int64_t j = 0; j < 2 * d(); ++j) sides[(i / kWays * 2 * d() + j) * kWays + i % kWays] = box[j];
      begins[i] = int32_t(leaf.begin * kLeaf);
    }
    reached_.reserve(room + kLanes<int32_t>);
  }

  void search(int c) {
    V query[D ? D : kWidestTree];
    for (int64_t k = 0; k < d(); ++k) query[k] = splat(task_->queries->tree.feature(k)[first_ + c]);
    const V gate = splat(selection_->gates()[c]);
    int32_t* const reached = reached_.data();
    int64_t count = 0;
    for (int64_t first = 0, end = std::ssize(leaves_); first < end; first += kWays) {
      const T* sides = sides_.data() + first * 2 * d();
      V bounds[1];
      const auto gap = [&](int, int64_t k) __attribute__((always_inline)) {
        return scaled(gap_to_box(query[k], load(sides + 2 * k * kWays), load(sides + (2 * k + 1) * kWays)), k);
      };
      norm_(d(), gap, gate, bounds);
      const unsigned lanes = lane_mask(bounds[0] <= gate) & ((1u << std::min<int64_t>(end - first, kWays)) - 1);
      store_chosen(reached + count, load(begins_.data() + first), lanes), count += std::popcount(lanes);
    }
    met_ += count;
    Line<T> line{keys_.reserve(count * kLeaf + Line<T>::kSlack), rows_.reserve(count * kLeaf + Line<T>::kSlack), 0};
    const Tree<T>& tree = task_->rows->tree;
    const T* const points = tree.feature(0);
    const int32_t* const numbers = reinterpret_cast<const int32_t*>(tree.numbers());
    const int64_t stride = tree.stride();
    for (const int64_t begin : std::span(reached, count)) {
      V keys[kLeaf / kWays];
      const auto gap = [&](int v, int64_t k) __attribute__((always_inline)) {
        return scaled(query[k] - load(points + k * stride + begin + v * kWays), k);
      };
      if constexpr (D == 0) norm_(d(), gap, gate, keys);
      PK_UNROLL
      for (int v = 0; v < kLeaf / kWays; ++v) {
        if constexpr (D > 0) keys[v] = total_as_along<D>(Squared{}, [&](int k) { return gap(v, k); });
        const unsigned lanes = lane_mask(keys[v] <= gate);
        store_chosen(line.values + line.count, keys[v], lanes);
        store_chosen(line.rows + line.count, load(numbers + begin + v * kWays), lanes);
        line.count += std::popcount(lanes);
      }
    }
    finish(task_->query_at(first_ + c), selection_->close(c), line);
    if (count > 4096) call_.team.advance(0);
  }

  // From keys to values.
  void finish(int64_t query, T radius, Line<T>& line) {
    if (task_->filter) keep_if(line, [&](int64_t i) { return task_->filter.admits_a_copy(query, line.rows[i]); });
    store(line.values + line.count, splat(T(1)));
    const bool is_finished = D > 0 && call_.measure->finish_keys(line.values, line.count);
    const int64_t itself = call_.one_set() ? query : -1;
    bool is_beyond = !is_finished;
    for (int64_t first = 0; first < line.count && is_finished; first += kWays) {
      unsigned lanes = lanes_above(first, line, radius);
      for (; lanes; lanes &= lanes - 1) {
        const int64_t i = first + std::countr_zero(lanes);
        T& value = line.values[i];
        // A row's own key is 0 unless it is NaN, which has passed no gate.
        if (value != value)
          value = line.rows[i] == itself ? 0 : *paired_.evaluate(1, [&](int) { return Pair{query, line.rows[i]}; });
        is_beyond |= !(value <= radius);
      }
    }
    for (int64_t first = 0, width = paired_width(call_); first < line.count && !is_finished; first += width) {
      const int count = int(std::min(width, line.count - first));
      const T* values = paired_.evaluate(count, [&](int i) { return Pair{query, line.rows[first + i]}; });
      copy_run(values, count, line.values + first);
    }
    if (is_beyond) keep_if(line, [&](int64_t i) { return line.values[i] <= radius; });
    catches_.write(query, line);
  }

  // Or NaN.
  static unsigned lanes_above(int64_t first, const Line<T>& line, T radius) {
    return lane_mask(~(load(line.values + first) <= radius)) &
           ((1u << std::min<int64_t>(line.count - first, kWays)) - 1);
  }

  template <class Test>
  static void keep_if(Line<T>& line, Test test) {
    int64_t kept = 0;
    for (int64_t i = 0; i < line.count; ++i) {
      const bool stays = test(i);
      line.values[kept] = line.values[i], line.rows[kept] = line.rows[i], kept += stays;
    }
    line.count = kept;
  }

  const Operation<T>& call_;
  const int64_t d_, most_leaves_;
  const Norm norm_;
  Walker& walker_;
  Paired<T> paired_;
  Catches<T> catches_;
  FinderPointer<T> descent_;
  const Task<T>* task_ = nullptr;
  Selection<T>* selection_ = nullptr;
  int64_t first_ = 0, met_ = 0;  // the panel's first place, and the leaves that its queries have met
  int64_t usual_ = 0;            // the leaves that a query of the last group met
  int grouped_ = kMostGrouped;
  T scales_[kWidestTree];
  Buffer<Node> nodes_;
  std::span<const Node> leaves_;
  Buffer<T> sides_, keys_;
  Buffer<int32_t> begins_, reached_, rows_;
};

}  // namespace

template <class T>
FinderPointer<T> make_reach(const Operation<T>& call, const Search& search, Walker& walker) {
  return with_norm<T>(call, [&]<class Norm>() -> FinderPointer<T> {
    if constexpr (std::is_same_v<Norm, NormOfCore<Squared, false>>) {
      if (call.d() == 2) return std::make_unique<Reach<T, Norm, 2>>(call, search, walker);
      if (call.d() == 3) return std::make_unique<Reach<T, Norm, 3>>(call, search, walker);
    }
    return std::make_unique<Reach<T, Norm, 0>>(call, search, walker);
  });
}

template FinderPointer<float> make_reach(const Operation<float>&, const Search&, Walker&);
template FinderPointer<double> make_reach(const Operation<double>&, const Search&, Walker&);

}  // namespace pairkit
