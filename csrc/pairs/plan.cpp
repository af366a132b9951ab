// Deals a call to shards, so that it takes at most 4 times its sums and 8 MiB a thread.
#include "pairs/plan.h"

#include "pairs/pairsets/pairset.h"

namespace pairkit {
namespace {

constexpr int64_t kThreadBytes = 8 << 20;
// The work, in the units of tile_work(), that repays a shard for each byte of a copy that it clears and merges.
constexpr double kWorkPerCopiedByte = 64;

int64_t summed_bytes(const Sum& sum, const Plan& plan) { return plan.summed_at_once(sum) * sum.item_bytes; }

// Copies are also harmless beside a far larger sum, or beside the scratch for points that are very wide.
bool is_large(const Call& call, const Sum& sum, const Plan& plan) {
  const int64_t bytes = summed_bytes(sum, plan);
  return bytes > plan.small_sum + call.output_bytes() / (4 * plan.shards) && bytes > plan.scratch / 8;
}

bool follows_rows(const Sum& sum, const Plan& plan) {
  return sum.side == Side::kBoth || sum.side == (plan.transposed ? Side::kX2 : Side::kX1);
}
bool follows_columns(const Sum& sum, const Plan& plan) {
  return sum.side == Side::kBoth || sum.side == (plan.transposed ? Side::kX1 : Side::kX2);
}
bool follows_owned_dims(const Sum& sum, const Plan& plan) {
  return std::ranges::any_of(plan.owned_dims, [&](int dim) { return Batch::varies(sum.out, dim); });
}

// The dimension of the batch whose blocks best divide a sum, or -1. Outer ones give longer runs of entries.
int dividing_dim(const Batch& batch, const Sum& sum, int shards) {
  int longest = -1;
  for (int dim = batch.dims() - 1; dim >= 0; --dim) {
    if (!Batch::varies(sum.out, dim)) continue;
    if (deals_evenly(batch.size(dim), shards)) return dim;
    if (longest < 0 || batch.size(dim) > batch.size(longest)) longest = dim;
  }
  return longest;
}

// Finds owners for the large sums that entries share: by blocks of the batch, or else within each entry.
void own_shared_sums(const Call& call, bool worth_dividing, Plan& plan) {
  int64_t blocks = plan.shards;
  for (size_t i = 0; i < call.sums.size(); ++i) {
    const Sum& sum = *call.sums[i];
    if (plan.keeping[i] != Keeping::kOwned || !sum.shared || follows_owned_dims(sum, plan)) continue;
    const int dim = dividing_dim(call.batch, sum, plan.shards);
    const bool prefers_spans = dim < 0 || (worth_dividing && !deals_evenly(call.batch.size(dim), plan.shards));
    if (prefers_spans && plan.divisible && sum.side != Side::kNeither) {
      plan.by_entry = false;
      return plan.owned_dims.clear();
    }
    if (dim < 0) continue;
    plan.owned_dims.push_back(dim);
    blocks = std::min(blocks, call.batch.size(dim));
  }
  plan.shards = int(blocks);
}

Claims claims_of(const Call& call, const Plan& plan) {
  Claims claims;
  for (size_t i = 0; i < call.sums.size() && !plan.by_entry; ++i) {
    const Sum& sum = *call.sums[i];
    if (plan.keeping[i] != Keeping::kOwned) continue;
    const auto claim = sum.shared ? Claims::kAlways : Claims::kUnlessOnce;
    if (follows_rows(sum, plan)) claims.rows = std::max(claims.rows, claim);
    if (follows_columns(sum, plan)) claims.columns = std::max(claims.columns, claim);
    claims.together |= sum.side == Side::kBoth;
  }
  return claims;
}

// What the spans make of the wish to keep a sum in some way.
Keeping granted(const Sum& sum, Keeping wish, const Plan& plan) {
  const bool rows = follows_rows(sum, plan), columns = follows_columns(sum, plan);
  const bool once = rows && columns ? plan.points_once : rows ? plan.rows_once : columns && plan.columns_once;
  if (!sum.shared && once) return Keeping::kWritten;
  const bool has_owners = plan.by_entry
                              ? !sum.shared || plan.shards == 1 || follows_owned_dims(sum, plan)
                              : (rows || columns) && (!rows || plan.owns_rows) && (!columns || plan.owns_columns);
  return has_owners ? wish : Keeping::kCopied;
}

// Sums of up to `copied` bytes are copied, however large that is.
Plan plan_for(const Call& call, int threads, int64_t copied) {
  Plan plan;
  call.pairs->choose_tiles(call, plan);
  plan.small_sum = std::max(plan.small_sum, copied);
  const int64_t entries = call.batch.entries(), runs = ceil_div(entries, plan.depth);
  plan.shards = plan.entry_cost * entries < kSerialWork ? 1 : threads;
  if (!plan.divisible) plan.shards = int(std::min<int64_t>(plan.shards, runs));
  const bool worth_dividing = plan.divisible && plan.entry_cost * plan.depth >= kSerialWork / 4;
  plan.by_entry = deals_evenly(runs, plan.shards) || !worth_dividing;

  plan.keeping.reserve(call.sums.size());
  for (const Sum* sum : call.sums) {
    plan.keeping.push_back(is_large(call, *sum, plan) ? Keeping::kOwned : Keeping::kCopied);
  }
  if (plan.by_entry && plan.shards > 1) own_shared_sums(call, worth_dividing, plan);
  plan.lot = std::max<int64_t>(runs / (32 * plan.shards), 1) * plan.depth;
  call.pairs->cut(call, claims_of(call, plan), plan);

  for (size_t i = 0; i < call.sums.size(); ++i) {
    plan.keeping[i] = granted(*call.sums[i], plan.keeping[i], plan);
    plan.ordered |= plan.keeping[i] == Keeping::kCopied && (!plan.by_entry || call.sums[i]->shared);
  }
  return plan;
}

// How many shards the memory allows. That matters only for points of many thousands of features.
int64_t affordable_shards(const Call& call, const Plan& plan) {
  int64_t available = 3 * call.output_bytes() + kThreadBytes * call.team.threads(), each = plan.scratch + 1;
  for (size_t i = 0; i < call.sums.size(); ++i) {
    const Sum& sum = *call.sums[i];
    if (plan.keeping[i] == Keeping::kCopied) each += 2 * summed_bytes(sum, plan);
    if (plan.keeping[i] == Keeping::kOwned) available -= sum.out.elements() * sum.item_bytes;
  }
  // Halving the speed would be too high a price for one shard's memory.
  return std::max<int64_t>(available / each, 2);
}

Plan affordable_plan(const Call& call, int threads, int64_t copied) {
  Plan plan = plan_for(call, threads, copied);
  if (plan.shards <= 2) return plan;
  const int64_t affordable = affordable_shards(call, plan);
  return affordable < plan.shards ? plan_for(call, int(affordable), copied) : plan;
}

// The bytes of the smallest sum that is not copied, or 0.
int64_t smallest_uncopied(const Call& call, const Plan& plan) {
  int64_t smallest = 0;
  for (size_t i = 0; i < call.sums.size(); ++i) {
    const int64_t bytes = summed_bytes(*call.sums[i], plan);
    if (plan.keeping[i] != Keeping::kCopied && (smallest == 0 || bytes < smallest)) smallest = bytes;
  }
  return smallest;
}

int64_t busy_shards(const Call& call, const Plan& plan) {
  return std::min<int64_t>(plan.shards, plan.by_entry ? call.batch.entries() : std::ssize(plan.spans));
}

}  // namespace

Plan make_plan(const Call& call) {
  const int threads = call.team.threads();
  Plan plan = affordable_plan(call, threads, 0);
  // A sum of a few wide rows, such as centroids, has few owners. Copying it may give far more shards work.
  const double wanted = std::max(1.5 * plan.shards, 3.0);
  const int64_t bytes = threads < wanted ? 0 : smallest_uncopied(call, plan);
  if (bytes == 0) return plan;
  const double cost = plan.entry_cost * (plan.by_entry ? call.batch.entries() : plan.depth);
  const double fitting = double(kThreadBytes) * threads / (2 * bytes + plan.reduction_scratch);
  const double repaid = std::min({cost / (kWorkPerCopiedByte * bytes), fitting, double(threads)});
  if (cost < kSerialWork || repaid < wanted) return plan;
  Plan copying = affordable_plan(call, int(repaid), bytes);
  if (busy_shards(call, copying) >= wanted) return copying;
  return plan;
}

}  // namespace pairkit
