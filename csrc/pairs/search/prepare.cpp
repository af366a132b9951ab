// Prepares the queries and the rows of a task for a method.
#include "pairs/bits.h"
#include "pairs/search/search.h"

namespace pairkit {
namespace {

// Fewer pairs than this cost little even if all of them tie.
constexpr double kFewPairs = 1 << 13;
// Up to this many queries, linking all the copies of rows would take several times as long as the search.
constexpr double kFewQueries = 64;

// From a row on. It has no data if the array is absent.
Matrix part_of(const Array& array, const Call& call, int64_t entry, int64_t row) {
  return array ? call.batch.matrix(array, entry).from(row, 0) : Matrix{};
}

template <class T>
class Preparation {
 public:
  Preparation(const Call& call, const Search& search, bool uses_store, int64_t panels, const Crew& crew, Task<T>& task)
      : call_(call),
        search_(search),
        store_(uses_store ? search.store : nullptr),
        n_(double(task.n())),
        m_(double(task.m())),
        d_(call.d()),
        panels_(panels),
        reading_(call.measure_traits.reading),
        mask_(part_of(search.mask, call, task.entry, task.window.row_begin)),
        query_labels_(part_of(search.query_labels, call, task.entry, task.window.column_begin)),
        row_labels_(part_of(search.row_labels, call, task.entry, task.window.row_begin)),
        crew_(crew),
        task_(task) {}

  void run() {
    if (call_.weights) read_weights();
    if (store_) task_.rows = kept_rows();
    // Kept copies are linked whatever their mask.
    if (store_ && mask_.data && task_.rows->distinct.is_thinned()) store_ = nullptr;
    if (!store_) task_.rows = rows();
    task_.filter.reset(store_ ? mask_ : Matrix{}, query_labels_, row_labels_, task_.rows->distinct, task_.m());
    // That reads every row, which takes as long as a few hundred times fewer queries do.
    if (task_.filter && task_.method == Method::kTree && 256 * n_ > m_) task_.filter.summarise(task_.rows->tree);
    task_.queries = are_rows_the_queries() ? task_.rows : queries();
  }

 private:
  std::shared_ptr<const Prepared<T>> kept_rows() const {
    const int64_t weights = call_.weights ? call_.batch.offset(call_.weights, task_.entry) : 0;
    // A stream needs nothing more than the scan.
    const Method like = task_.method == Method::kStream ? Method::kScan : task_.method;
    const Store::Key key{sizeof(T), int(like), task_.m(), d_, task_.x2.data - call_.x2().data, weights};
    return store_->find<Prepared<T>>(key, [&] { return rows(); });
  }

  // Equal queries with different radii have different answers.
  bool share_answers() const { return !search_.harvest || task_.limits.row_stride == 0; }

  bool are_rows_the_queries() const {
    const Distinct& rows = task_.rows->distinct;
    const bool are_alike = share_answers() && !query_labels_.data;
    return call_.one_set() && rows.unmasked_count() == task_.n() && (are_alike || !rows.is_thinned());
  }

  // Extreme weights would take a bound out of range before the measure, so they leave only the scan.
  void read_weights() {
    T* weights = task_.weights.reserve(d_);
    call_.batch.matrix(call_.weights, task_.entry).read(0, 0, d_, weights);
    const double p = call_.measure_traits.norm;
    if (task_.method == Method::kScan || p == kInfinity<double>) return;
    T* scales = task_.scales.zeroed(round_up(d_, kHalvesChunk));
    for (int64_t k = 0; k < d_; ++k) {
      scales[k] = T(std::pow(double(weights[k]), 1 / p));
      if (!(weights[k] == 0 || (scales[k] > T(0x1p-40) && scales[k] < T(0x1p40)))) task_.method = Method::kScan;
    }
  }

  // From how many copies of a row it pays to drop them: each query may have to measure them all.
  double row_copies() const { return std::max(store_ ? 0 : m_ / (16 * n_), 4.0); }
  // A query that is far away, as padding is, measures every row.
  double query_copies() const { return std::max(32 * n_ / m_, 2.0); }

  // Counts are exact, and never inf.
  bool ties_are_free() const {
    return task_.method == Method::kScan && call_.measure_traits.is_exact && call_.measure_traits.norm == 0 &&
           !call_.weights;
  }
  // The bytes that a search may take, beside its lists.
  double affordable() const {
    return 0.28 * m_ * double(d_ * item_size(task_.x2.dtype)) + (16 << 20) / tasks_of(call_);
  }

  enum class Copies { kKept, kTrimmed, kLinked };

  void arrange(Prepared<T>& set, const Distinct::Rows& rows, Copies treatment, double copies) const {
    // Wide rows come from memory, and a few queries measure them again in less time than another pass takes.
    const bool trims = treatment == Copies::kTrimmed;
    const bool may_pay = (store_ ? m_ : n_) * m_ > kFewPairs && !(trims && n_ < 4 && d_ >= 64) && !ties_are_free();
    if (treatment != Copies::kKept && may_pay && set.distinct.has_copies(rows, copies)) {
      trims ? set.distinct.trim(rows, search_.k, crew_) : set.distinct.thin(rows, crew_);
    }
    if (task_.method == Method::kTree)
      set.tree.build(set.distinct, rows.points, reading_, d_, task_.scales.data(), crew_);
  }

  std::shared_ptr<Prepared<T>> queries() const {
    auto set = std::make_shared<Prepared<T>>();
    set->distinct.reset(task_.n(), d_);
    arrange(*set, {task_.x1, query_labels_}, share_answers() ? Copies::kLinked : Copies::kKept, query_copies());
    return set;
  }

  // What is kept must serve any mask.
  std::shared_ptr<Prepared<T>> rows() const {
    tally.prepared += task_.m();
    // Linking the copies takes about 20 bytes a row, for which a tree leaves room.
    const bool is_too_large = task_.method != Method::kTree && 20 * m_ > std::max(affordable(), 8e6);
    const bool trims = !store_ && !call_.one_set() && (n_ <= kFewQueries || is_too_large);
    const auto rows = std::make_shared<Prepared<T>>();
    rows->distinct.reset(task_.m(), d_, store_ ? Matrix{} : mask_);
    // The filter finds a linked copy that suits a query, but a copy that is dropped must be no loss to any.
    arrange(*rows, {task_.x2, trims ? row_labels_ : Matrix{}},
            !trims                  ? Copies::kLinked
            : search_.k < task_.m() ? Copies::kTrimmed
                                    : Copies::kKept,
            row_copies());
    if (rows->distinct.size() == 0) return rows;
    if (task_.method == Method::kScreen || task_.method == Method::kLeastTwo) {
      rows->centre.choose(rows->distinct, task_.x2, reading_, d_);
    }
    if (task_.method == Method::kScreen) {
      // Otherwise each panel rounds the rows as it meets them.
      if (store_ || (panels_ > 2 && double(Digits::size(rows->distinct.size(), d_)) < affordable())) round(*rows);
    }
    if (reading_ == Reading::kTruths && store_) pack(*rows);
    return rows;
  }

  void round(Prepared<T>& rows) const {
    const int64_t count = rows.distinct.size();
    rows.digits.reserve(count, d_);
    const Crew crew = crew_.for_work(double(count) * (30 + d_ / 4));
    crew.share(count, ceil_div(1 << 19, d_ + 128), [&](int64_t begin, int64_t end) {
      Rounder<T> rounder(call_.measure_traits, d_);
      Ahead none;
      rounder.begin(rows.centre, task_.scales.data());
      rounder.round_rows(rows.distinct, task_.x2, {begin, int(end - begin)}, rows.digits, begin, none);
    });
  }

  void pack(Prepared<T>& rows) const {
    const int64_t bytes = packed_bytes(reading_, d_);
    uint8_t* to = rows.bits.reserve(task_.m() * bytes);
    crew_.for_work(m_ * double(bytes)).share(task_.m(), ceil_div(1 << 16, bytes), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) pack_bits(task_.x2.from(row, 0), reading_, d_, to + row * bytes);
    });
  }

  const Call& call_;
  const Search& search_;
  Store* store_;
  const double n_, m_;
  const int64_t d_, panels_;
  const Reading reading_;
  const Matrix mask_, query_labels_, row_labels_;
  const Crew& crew_;
  Task<T>& task_;
};

}  // namespace

template <class T>
void prepare_task(const Call& call, const Search& search, const Approach& approach, int64_t panels, int64_t entry,
                  const Crew& crew, Task<T>& task) {
  const Region& window = task.window = approach.window;
  task.entry = entry, task.method = approach.method, task.queries = task.rows = nullptr;
  task.x1 = part_of(call.x1, call, entry, window.column_begin),
  task.x2 = part_of(call.x2(), call, entry, window.row_begin);
  task.limits = part_of(search.limits, call, entry, window.column_begin);
  Preparation<T>(call, search, approach.uses_store, panels, crew, task).run();
}

template void prepare_task(const Call&, const Search&, const Approach&, int64_t, int64_t, const Crew&, Task<float>&);
template void prepare_task(const Call&, const Search&, const Approach&, int64_t, int64_t, const Crew&, Task<double>&);

}  // namespace pairkit
