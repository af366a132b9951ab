// Chooses the layout and the size of a tile, and cuts rectangles into spans.
#include "pairs/pairsets/tiled.h"

#include "pairs/pairsets/runs.h"
#include "pairs/pairsets/stacked.h"
#include "pairs/products.h"
#include "pairs/rounds.h"

namespace pairkit {
namespace {

// A packed panel is read once per tile, so it should stay in L2 where it can, and must stay modest per
// thread.
constexpr int64_t kPanelBytes = 1 << 19;
// What a reduction may hold for a panel, unless one strip takes more.
constexpr int64_t kReductionBytes = 1 << 25;
// A reduction keeps several copies of a panel of its own numbers, so one should take no more than this. Narrower
// panels than the least would wait for the rows' numbers.
constexpr int64_t kPairWorkBytes = 1 << 20, kLeastPairWorkWidth = 64;
// With fewer points on a side or pairs than this, centring and guarding cost more than the expansion saves.
constexpr int64_t kExpansionSide = 64, kExpansionPairs = 96 * 96;
// The same for the expanded gradient.
constexpr int64_t kProductWidth = 48, kProductSide = 24;
// The scratch that backward may take for its narrowest tiles, besides as much as its gradients.
constexpr int64_t kScratchBytes = 6 << 20;
// Up to this width, storing a result takes longer than computing it.
constexpr int64_t kStoreBoundWidth = 32;
// What a batch entry costs, however small, in the units of tile_work().
constexpr double kEntryWork = 4000;
// The same in cycles.
constexpr double kEntryCycles = 350;
// What a kernel's term costs for each pair.
constexpr int64_t kTermWork = 16;

int64_t strip_of(const Call& call) { return kStripVectors * call.lanes(); }

// Panels are multiples of this.
int64_t column_grain(const Call& call, const Plan& plan) { return plan.layout == Layout::kAcross ? strip_of(call) : 4; }

// The width of the fewest equal panels, so that the last is not a sliver.
int equal_panels(int64_t columns, int64_t widest, int64_t grain) {
  return int(std::min(round_up(ceil_div(columns, ceil_div(columns, widest)), grain), widest));
}

Region whole_entry(const Call& call, const Plan& plan) {
  return plan.transposed ? Region{0, call.m(), 0, call.n()} : Region{0, call.n(), 0, call.m()};
}

// Of all the pairs, or else of the region that a typical pair lies in. It starts at 0.
Region typical_region(const Call& call, std::span<const Region> regions, const Plan& plan) {
  if (regions.empty()) return whole_entry(call, plan);
  double pairs = 1e-9, rows = 0, columns = 0;
  for (const Region& region : regions) {
    const double own = double(region.rows()) * double(region.columns());
    pairs += own, rows += own * double(region.rows()), columns += own * double(region.columns());
  }
  const Region typical{0, std::max<int64_t>(std::llround(rows / pairs), 1), 0,
                       std::max<int64_t>(std::llround(columns / pairs), 1)};
  return plan.transposed ? typical.transposed() : typical;
}

double work_in(const Region& region, int64_t d, const Plan& plan) {
  return double(region.rows()) * tile_work(region.columns(), d) / (plan.triangle ? 2 : 1);
}

bool is_store_bound(const Call& call) {
  return !call.backward() && call.reduction_traits.output == ReductionTraits::Output::kPerPair &&
         call.d() <= kStoreBoundWidth;
}

// Rough cycles for each column, in either layout.
struct Costs {
  double across, along;

  Costs(const Call& call, int64_t rows, int64_t columns) {
    const int64_t d = call.d(), lanes = call.lanes(), strip = strip_of(call);
    const double padding = double(round_up(columns, strip)) / columns;
    across = padding * d * (4.0 + 0.6 * rows) / lanes;
    // Along the features each pair ends with a horizontal sum. A grid shares its loads.
    const bool is_grid = std::min(rows, columns) > 1 && !call.weights;
    along = rows * ((is_grid ? 0.8 : 1.2) * ceil_div(d, lanes) + 12);
    const ReductionTraits& reduction = call.reduction_traits;
    if (!call.backward() || !is_grid || reduction.repeatable || reduction.pair_work) return;
    // It is the contraction that counts, all the more if the values are read from the result.
    const double evaluating = call.result && !call.params ? 0 : 1;
    const double panel =
        double(std::clamp<int64_t>(kPanelBytes / 2 / (d * call.item_bytes), strip, round_up(columns, strip)));
    across = evaluating * across + padding * d * (16.0 + (1.6 + 4 * lanes / panel) * rows) / lanes;
    along = evaluating * along + rows * (1.6 * ceil_div(d, lanes) + 8);
  }
};

void choose_size(const Call& call, int64_t columns, Plan& plan) {
  // Each panel centres the rows again, and the expansion reads its own only once for many rows. In backward, only large
  // gradients leave room for the scratch.
  const bool has_room = !call.backward() || call.output_bytes() >= 8 * kPanelBytes * call.team.threads();
  const int64_t panel_bytes = plan.expand && call.measure_traits.expands && has_room ? 2 * kPanelBytes : kPanelBytes;
  const int64_t d = call.d(), fitting = panel_bytes / (d * call.item_bytes), strip = strip_of(call);
  if (plan.layout == Layout::kAlong) {
    // 32 is the longest plain chain of additions in backward.
    plan.height = plan.width = int(std::clamp<int64_t>(fitting, 4, 32));
    return;
  }
  // A row's sum over the panel is a plain chain in each lane, which must not pass 32 additions.
  int64_t width = std::min(32 * call.lanes(), 256);
  // Several planes must fit in L1 together, unless the core dwarfs the passes over them.
  plan.height = (d > kStoreBoundWidth || plan.triangle) && !call.backward() ? 48 : 24;
  // Long lines let the hardware prefetch the result.
  if (is_store_bound(call) && !plan.triangle) width = 2048 / call.item_bytes, plan.height = 12;
  if (plan.expand_gradient) {
    plan.height = Products<float>::kBand;
    plan.gathered_rows = int(std::clamp<int64_t>(fitting, plan.height, kOuterDepth));
    // The products add to the sums themselves, so copies of those would be most of the traffic.
    plan.small_sum /= 8;
  }
  const int64_t most = call.backward() && !plan.expand_gradient ? kPanelBytes / 2 / (d * call.item_bytes) : fitting;
  if (const int64_t bytes = call.reduction_traits.column_bytes) width = std::min(width, kReductionBytes / bytes);
  if (const int64_t bytes = call.reduction_traits.pair_work * call.item_bytes)
    width = std::min(width, std::max(kPairWorkBytes / bytes, kLeastPairWorkWidth));
  plan.width = equal_panels(columns, std::max<int64_t>(std::min(width, most) / strip, 1) * strip, strip);
}

// Cuts a region into about `pieces` spans, which any shard may take.
void cut_freely(const Region& region, int64_t pieces, bool may_cut_rows, bool rows_first, Plan& plan) {
  const int64_t rows = region.rows(), panels = ceil_div(region.columns(), plan.width);
  // Each band of rows packs the panels again.
  const int64_t most_bands = may_cut_rows ? ceil_div(rows, 4 * plan.height) : 1;
  int64_t bands = std::min(rows_first ? pieces : ceil_div(pieces, panels), most_bands);
  if (rows_first) bands = std::max(bands, ceil_div(rows, 512));
  if (!rows_first && 2 * panels >= pieces) bands = 1;
  const int64_t height = round_up(ceil_div(rows, bands), plan.height);
  const int64_t width = std::max<int64_t>(panels / ceil_div(pieces, bands), 1) * plan.width;
  for (int64_t r = region.row_begin; r < region.row_end; r += height) {
    for (int64_t c = region.column_begin; c < region.column_end; c += width) {
      const Span span{{r, std::min(r + height, region.row_end), c, std::min(c + width, region.column_end)}};
      if (!plan.triangle || r < span.column_end) plan.spans.push_back(span);
    }
  }
}

}  // namespace

void Tiled::choose_tiles(const Call& call, Plan& plan) const {
  const ReductionTraits& reduction = call.reduction_traits;
  plan.transposed = reduction.transposed;
  plan.triangle = is_triangle(call);
  require(!plan.triangle || !reduction.is_by_query(), "a triangle completes no query");
  const Region whole = whole_entry(call, plan), typical = typical_region(call, regions_, plan);
  const int64_t rows = typical.rows(), columns = typical.columns(), d = call.d();
  const Costs costs(call, rows, columns);
  if (choose_stack(call, kEntryCycles + std::min(costs.across, costs.along) * columns / (plan.triangle ? 2 : 1), plan))
    return void(plan.transposed = plan.triangle = false);
  const bool fits = d * strip_of(call) * call.item_bytes <= 8 * kPanelBytes;
  const bool has_products = call.backward() && call.measure_traits.expands && !call.weights && d >= kProductWidth;
  const bool repays = std::min(rows, columns) >= (has_products ? kProductSide : kExpansionSide) &&
                      double(rows) * columns >= kExpansionPairs;
  const int64_t least_scratch = (9 * strip_of(call) + 5 * Products<float>::kBand) * d * call.item_bytes;
  const bool affords = !call.backward() || least_scratch <= kScratchBytes + call.output_bytes();
  const bool may_expand = fits && affords && !reduction.repeatable && d >= kExpansionWidth && repays;
  const bool across = (fits && costs.across <= costs.along) || (may_expand && has_products);
  plan.layout = across ? Layout::kAcross : Layout::kAlong;
  plan.expand = may_expand && across, plan.expand_gradient = may_expand && has_products;
  choose_size(call, columns, plan);

  const std::span regions = regions_.empty() ? std::span(&whole, 1) : regions_;
  for (const Region& region : regions) plan.entry_work += work_in(region, d, plan);
  plan.work_per_poll =
      kWorkPerPoll * tile_work(1, d) / tile_work(1, d + kTermWork * call.term_count() + reduction.pair_work);
  // The reduction's own work, loading the points, and backward's three passes count too.
  const double reducing = plan.entry_work * reduction.pair_work / tile_work(1, d);
  const double loading = kEntryWork * double(regions.size()) + 6.0 * (whole.rows() + whole.columns()) * (d + 8);
  plan.entry_cost = (plan.entry_work * (across ? 1 : 2) + reducing + loading) * (call.backward() ? 3 : 1);
  if (!call.backward()) return void(plan.reduction_scratch = 5 * plan.width * reduction.pair_work * call.item_bytes);
  // A column is converted, packed, centred, summed and carried. A row needs less.
  const int64_t points =
      (across ? 9 : 4) * plan.width + 4 * std::min<int64_t>(plan.height, rows) + 2 * plan.gathered_rows;
  plan.scratch = points * (d + reduction.pair_work) * call.item_bytes;
}

void Tiled::cut(const Call& call, const Claims& claims, Plan& plan) const {
  if (plan.layout == Layout::kStacked) return cut_in_runs(call, plan);
  const Region whole = whole_entry(call, plan);
  const bool completes = call.reduction_traits.is_by_query() && !call.backward();
  std::vector<Region> filled;
  for (const Region& given : regions_) {
    const Region region = plan.transposed ? given.transposed() : given;
    // A query that meets no row has a result too.
    if (completes ? region.columns() > 0 : !region.is_empty()) filled.push_back(region);
  }
  // Shards take spans from the end, and the small ones then even out the large.
  std::ranges::stable_sort(filled, {}, [](const Region& region) { return double(region.rows()) * region.columns(); });
  const std::span regions = regions_.empty() ? std::span(&whole, 1) : filled;
  const int64_t rows = whole.rows(), columns = whole.columns(), grain = column_grain(call, plan);
  const bool across = plan.layout == Layout::kAcross;
  const bool may_cut_rows = call.reduction_traits.output != ReductionTraits::Output::kPerQuery || call.backward();
  // A triangle's spans differ in size, so it takes more of them to balance.
  const int64_t pieces = plan.by_entry ? 1 : (plan.triangle ? 16 : 8) * plan.shards;
  int64_t narrowed = plan.width;
  if (!plan.by_entry && (rows < 4 * plan.height || (across && !may_cut_rows))) {
    narrowed = std::min(narrowed, round_up(ceil_div(columns, (across ? 1 : 2) * plan.shards), grain));
  }
  // Such panels pair off evenly: the first with the last, and so on.
  if (!plan.by_entry && plan.triangle)
    narrowed =
        std::min(narrowed, std::max<int64_t>(round_up(ceil_div(columns, 2 * plan.shards), grain), across ? 64 : 0));
  // A free cut has one panel if that is wide enough, and splits no panel's rows if there are enough of them.
  // Regions may leave out rows, whose sums must then be cleared. So none is written, and all that are large need
  // owners.
  const bool is_whole = regions_.empty();
  const bool claims_rows = claims.rows == Claims::kAlways || (claims.rows && (columns > narrowed || !is_whole));
  const bool own_columns = claims.columns == Claims::kAlways || (claims.columns && !is_whole) ||
                           (claims.columns && (claims_rows || 2 * ceil_div(columns, narrowed) < pieces));
  const bool own_rows = claims_rows || (claims.rows && own_columns);

  if (claims.together || (plan.triangle && (claims.rows || claims.columns))) {
    cut_in_tournament(regions, grain, plan);
  } else if (own_rows || own_columns) {
    cut_in_blocks(regions, own_rows, own_columns, {across ? kContractRows : 1, grain}, plan);
  } else {
    plan.width = int(narrowed);
    for (const Region& region : regions) {
      if (region.rows() == 0) {
        plan.spans.push_back({region});
        continue;
      }
      // Threads that store to different rows do not fault in the same pages.
      cut_freely(region, int64_t(std::ceil(pieces * (work_in(region, call.d(), plan) / plan.entry_work))), may_cut_rows,
                 is_store_bound(call), plan);
    }
  }

  plan.rows_once = plan.columns_once = is_whole && !plan.triangle;
  for (Span& span : plan.spans) {
    span.width = span.shard == Span::kAnyShard ? plan.width : equal_panels(span.columns(), plan.width, grain);
    plan.rows_once &= span.columns() == columns && span.width >= columns;
    plan.columns_once &= span.rows() == rows;
  }
  // The products add to a column many times, but still from one shard.
  if (plan.expand_gradient) plan.owns_columns |= std::exchange(plan.columns_once, false);
}

}  // namespace pairkit
