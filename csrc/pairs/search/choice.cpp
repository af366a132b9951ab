// Chooses a search's method from its shapes. The data have their say later: a method that they defeat gives up.
#include "pairs/search/search.h"

namespace pairkit {
namespace {

// Below this, a power of a quotient that underflows still matters.
constexpr double kLeastTreeNorm = 0.25;

bool allows(Method method, const Call& call, const Search& search, bool filters) {
  const MeasureTraits& traits = call.measure_traits;
  if (method == Method::kScan) return true;
  if (std::max(call.n(), call.m()) > kMostNumbered) return false;
  if (method == Method::kTree) return traits.norm >= kLeastTreeNorm && call.d() <= kWidestTree;
  if (method == Method::kStream) return (traits.norm == 2 || traits.is_product) && !call.weights;
  if (method == Method::kLeastTwo)
    return traits.norm == 2 && search.k == 1 && call.d() <= kDepth && !filters && !search.harvest;
  return (traits.norm == 2 || traits.is_product) && call.d() <= kWidestRounded &&
         byte_instructions().product != ByteProduct::kNone;
}

// Beside AVX2. Many cores take AVX-512 in two halves.
constexpr double kVectorTime = kVectorBytes == 64 ? 0.7 : 32.0 / kVectorBytes;

// Rough nanoseconds on one core, fitted with AVX2 on points that fill their space. What all methods spend is left out.
class Costs {
 public:
  Costs(const Call& call, int64_t n, double m, double k, bool is_kept)
      : call_(call),
        queries_(n),
        is_kept_(is_kept),
        n_(double(n)),
        m_(m),
        d_(double(call.d())),
        k_(std::min(k, m)),
        lane_(kVectorTime * call.item_bytes / 4),
        halvings_(std::log2(m_ / k_)) {}

  double of(Method method) const {
    switch (method) {
      case Method::kScan:
        return scan();
      case Method::kScreen:
        return screen();
      case Method::kTree:
        return tree();
      case Method::kStream:
        return stream();
      case Method::kLeastTwo:
        return least_two();
    }
    return kInfinity<double>;
  }

 private:
  double pairs() const { return double(round_up(queries_, 8)) * m_; }
  double direct_pair() const { return lane_ * (0.14 + 0.026 * d_); }
  // Rows that come in no useful order lower the gates more slowly than a tree's do.
  double warming() const { return n_ * k_ * std::max(14 * halvings_ - 35, 0.0); }

  bool takes_lengths() const {
    return call_.measure_traits.is_product || call_.measure_traits.reading == Reading::kDirections;
  }

  double scan() const {
    const double p = call_.measure_traits.norm;
    const bool takes_powers = p > 0 && p != 1 && p != 2 && p != kInfinity<double>;
    const double padded = n_ < 4 ? pairs() : double(round_up(queries_, kStripVectors * call_.lanes())) * m_;
    return padded * direct_pair() * (takes_powers ? 12 : 1) + warming() + (takes_lengths() ? m_ * (8 + 0.1 * d_) : 0);
  }

  double screen() const {
    const double products = pairs() * kVectorTime * (0.36 + 0.008 * d_);
    const double survivors = n_ * (k_ + 1.5) * halvings_ * (8 + 0.17 * d_);
    // It should promise a clear gain, as it may be defeated.
    return 1.1 * (products + survivors + (is_kept_ ? 0 : m_ * (20 + (takes_lengths() ? 0.35 : 0.25) * d_))) +
           warming() + 2000;
  }

  double tree() const {
    const double built = (is_kept_ ? 0 : m_) + (call_.one_set() ? 0 : n_);
    // Beyond 8 features, the memory that a search may take has no room for a large copy.
    if (d_ > 8 &&
        (n_ + m_) * (d_ + 4) * call_.item_bytes * std::min<int64_t>(tasks_of(call_), call_.team.threads()) > 24 << 20)
      return kInfinity<double>;
    // The sparser the queries, the less a vector of them has in common.
    const double met = 110 * std::pow(1.55, d_) * std::pow(k_, 0.3) * std::clamp(std::pow(m_ / n_, 0.25), 1.0, 4.0);
    return built * (28 + 7.5 * d_) + pairs() * met / (met + m_) * (d_ > 8 ? 2.8 : 2.2) * direct_pair() + 2000;
  }

  double least_two() const {
    const double loads = m_ * (15 + 0.3 * d_) * (m_ > 256 ? std::ceil(n_ / 256) : 1);
    return queries_ < 1024 ? kInfinity<double> : pairs() * lane_ * (0.09 + 0.021 * d_) + loads + warming() / 2;
  }

  // An Index has digits, which take a quarter of the time to read.
  double stream() const {
    return m_ * (4 + (is_kept_ ? 0.15 * d_ : 0) + n_ * (2 + lane_ * (takes_lengths() ? 0.027 : 0.04) * d_)) +
           2 * warming() + 1000;
  }

  const Call& call_;
  const int64_t queries_;
  const bool is_kept_;
  const double n_, m_, d_, k_, lane_, halvings_;
};

// From a sample.
double unmasked_share(const Call& call, const Search& search, const Region& window) {
  if (!search.mask) return 1;
  const int64_t samples = std::min<int64_t>(window.rows(), 509);
  double found = 0.5;
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t begin = i * window.rows() / samples, end = (i + 1) * window.rows() / samples;
    const Matrix mask = call.batch.matrix(search.mask, i % call.batch.entries()).from(window.row_begin, 0);
    found += *mask.row<uint8_t>(begin + i * 40'503 % (end - begin)) != 0;
  }
  return std::min(found / double(samples), 1.0);
}

}  // namespace

Approach choose_approach(const Call& call, const Search& search, const Region& window) {
  Approach best{window, Method::kScan, false, kInfinity<double>};
  if (window.is_empty()) return best.cost = double(window.columns() * search.usual_k()), best;
  const double share = unmasked_share(call, search, window), m = double(window.rows()), k = double(search.usual_k());
  for (const bool uses_store : {true, false}) {
    if (uses_store ? !search.store : search.store && !search.mask) continue;
    const bool filters = search.row_labels || (search.mask && uses_store);
    const Costs costs(call, window.columns(), uses_store ? m : std::max(m * share, 1.0), uses_store ? k / share : k,
                      uses_store);
    const bool is_forced = forced_method && allows(*forced_method, call, search, filters);
    for (const Method method : {Method::kScan, Method::kScreen, Method::kTree, Method::kLeastTwo, Method::kStream}) {
      if (is_forced ? method != *forced_method : !allows(method, call, search, filters)) continue;
      const double cost = std::min(costs.of(method), 1e300);
      if (cost < best.cost) best = {window, method, uses_store, cost};
    }
    if (is_forced) break;
  }
  return best;
}

}  // namespace pairkit
