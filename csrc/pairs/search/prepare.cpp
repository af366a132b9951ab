// Prepares both sets of a batch entry for a method.
#include "pairs/bits.h"
#include "pairs/search/search.h"

namespace pairkit {
namespace {

// Fewer pairs than this cost little even if all of them tie.
constexpr double kFewPairs = 1 << 13;
// Up to this many queries, linking all the copies of rows would take several times as long as the search.
constexpr double kFewQueries = 64;

template <class T>
class Preparation {
 public:
  Preparation(const Call& call, const Search& search, int64_t panels, const Crew& crew, Task<T>& task)
      : call_(call),
        search_(search),
        n_(double(call.n())),
        m_(double(call.m())),
        d_(call.d()),
        panels_(panels),
        reading_(call.measure_traits.reading),
        crew_(crew),
        task_(task) {}

  void run() {
    if (call_.weights) read_weights();
    const auto prepare_rows = [&] { return rows(); };
    if (Store* store = search_.store) {
      const int64_t weights = call_.weights ? call_.batch.offset(call_.weights, task_.entry) : 0;
      // A stream needs nothing more than the scan.
      const Method like = task_.method == Method::kStream ? Method::kScan : task_.method;
      const Store::Key key{sizeof(T), int(like), call_.m(), d_, call_.batch.offset(call_.x2(), task_.entry), weights};
      task_.rows = store->find<Prepared<T>>(key, prepare_rows);
    } else {
      task_.rows = prepare_rows();
    }
    task_.queries = call_.one_set() ? task_.rows : arranged(task_.x1, call_.n(), query_copies(), false);
  }

 private:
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
  double row_copies() const { return std::max(search_.store ? 0 : m_ / (16 * n_), 4.0); }
  // A query that is far away, as padding is, measures every row.
  double query_copies() const { return std::max(32 * n_ / m_, 2.0); }

  // Counts are exact, and never inf.
  bool ties_are_free() const {
    return task_.method == Method::kScan && call_.measure_traits.is_exact && call_.measure_traits.norm == 0 &&
           !call_.weights;
  }
  // The bytes that a search may take, beside its lists.
  double affordable() const {
    return 0.28 * m_ * double(d_ * item_size(task_.x2.dtype)) + (16 << 20) / call_.batch.entries();
  }

  std::shared_ptr<Prepared<T>> arranged(const Matrix& matrix, int64_t count, double copies, bool trims) const {
    auto set = std::make_shared<Prepared<T>>();
    Distinct& distinct = set->distinct;
    distinct.reset(count, d_);
    // Wide rows come from memory, and a few queries measure them again in less time than another pass takes.
    const bool may_pay =
        (search_.store ? m_ : n_) * m_ > kFewPairs && !(trims && n_ < 4 && d_ >= 64) && !ties_are_free();
    if (may_pay && distinct.has_copies(matrix, copies)) {
      trims ? distinct.trim(matrix, search_.k, crew_) : distinct.thin(matrix, crew_);
    }
    if (task_.method == Method::kTree) set->tree.build(set->distinct, matrix, reading_, d_, task_.scales.data(), crew_);
    return set;
  }

  std::shared_ptr<Prepared<T>> rows() const {
    tally.prepared += call_.m();
    // Linking the copies takes about 20 bytes a row, for which a tree leaves room.
    const bool is_too_large = task_.method != Method::kTree && 20 * m_ > std::max(affordable(), 8e6);
    const bool trims = !search_.store && !call_.one_set() && (n_ <= kFewQueries || is_too_large);
    const auto rows = arranged(task_.x2, call_.m(), row_copies(), trims);
    if (task_.method == Method::kScreen || task_.method == Method::kLeastTwo) {
      rows->centre.choose(rows->distinct, task_.x2, reading_, d_);
    }
    if (task_.method == Method::kScreen) {
      // Otherwise each panel rounds the rows as it meets them.
      if (search_.store || (panels_ > 2 && double(Digits::size(rows->distinct.size(), d_)) < affordable()))
        round(*rows);
    }
    if (reading_ == Reading::kTruths && search_.store) pack(*rows);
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
    uint8_t* to = rows.bits.reserve(call_.m() * bytes);
    crew_.for_work(m_ * double(bytes)).share(call_.m(), ceil_div(1 << 16, bytes), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) pack_bits(task_.x2.from(row, 0), reading_, d_, to + row * bytes);
    });
  }

  const Call& call_;
  const Search& search_;
  const double n_, m_;
  const int64_t d_, panels_;
  const Reading reading_;
  const Crew& crew_;
  Task<T>& task_;
};

}  // namespace

template <class T>
void prepare_task(const Call& call, const Search& search, Method method, int64_t panels, int64_t entry,
                  const Crew& crew, Task<T>& task) {
  task.entry = entry, task.method = method, task.queries = task.rows = nullptr;
  task.x1 = call.batch.matrix(call.x1, entry), task.x2 = call.batch.matrix(call.x2(), entry);
  Preparation<T>(call, search, panels, crew, task).run();
}

template void prepare_task(const Call&, const Search&, Method, int64_t, int64_t, const Crew&, Task<float>&);
template void prepare_task(const Call&, const Search&, Method, int64_t, int64_t, const Crew&, Task<double>&);

}  // namespace pairkit
