#include "pairs/plan.h"

namespace pairkit {
namespace {

// A packed panel is read once per tile, so it should stay in L2 where it can, and must stay modest per
// thread.
constexpr int64_t kPanelBytes = 1 << 19;
// What a sink may hold for a panel, unless one strip takes more.
constexpr int64_t kSinkBytes = 1 << 25;
// Below this width and this many rows and columns, centring and guarding cost more than the expansion saves.
constexpr int64_t kExpansionWidth = kChain + 1, kExpansionSide = 128;
// Up to this width, storing a result takes longer than computing it.
constexpr int64_t kStoreBoundWidth = 32;
// What a batch entry costs, however small, in the units of tile_work().
constexpr double kEntryWork = 4000;
// What a kernel's term costs for each pair.
constexpr int64_t kTermWork = 16;

template <class T>
Layout choose_layout(int64_t rows, int64_t columns, int64_t d) {
  constexpr int lanes = kLanes<T>;
  if (d * kStrip<T> * int64_t{sizeof(T)} > 8 * kPanelBytes) return Layout::kAlong;
  // Rough cycles per column. Along the features each pair loads both points and ends with a horizontal sum.
  const double padding = double(round_up(columns, kStrip<T>)) / columns;
  const double across = padding * d * (4.0 + 0.6 * rows) / lanes, along = rows * (1.2 * ceil_div(d, lanes) + 12);
  return across <= along ? Layout::kAcross : Layout::kAlong;
}

template <class T>
void choose_tile(const Call& call, const SinkTraits& sink, int64_t columns, Plan& plan) {
  const int64_t d = call.d(), fitting = kPanelBytes / (d * sizeof(T));
  if (plan.layout == Layout::kAlong) {
    // 32 is the longest plain chain of additions in backward.
    plan.height = plan.width = int(std::clamp<int64_t>(fitting, 4, 32));
    return;
  }
  // A row's sum over the panel is a plain chain in each lane, which must not pass 32 additions.
  int64_t width = std::min(32 * kLanes<T>, 256);
  // Several planes must fit in L1 together, unless the core dwarfs the passes over them.
  plan.height = (d > kStoreBoundWidth || plan.triangle) && !call.backward() ? 48 : 24;
  if (!call.backward() && sink.output == SinkTraits::Output::kPerPair && d <= kStoreBoundWidth && !plan.triangle) {
    // Long lines let the hardware prefetch the result.
    width = 2048 / sizeof(T), plan.height = 12;
  }
  // The expanded gradient moves several copies of each point, which only a larger tile repays.
  if (plan.expand_gradient) plan.height = 48;
  const int64_t most = call.backward() && !plan.expand_gradient ? fitting / 2 : fitting;
  if (sink.column_bytes) width = std::min(width, kSinkBytes / sink.column_bytes);
  width = std::max<int64_t>(std::min(width, most) / kStrip<T>, 1) * kStrip<T>;
  // Equal panels, so that the last is not a sliver.
  plan.width = int(round_up(ceil_div(columns, ceil_div(columns, width)), kStrip<T>));
}

// Cuts the rectangle into about `pieces` spans.
void cut(const Span& whole, int64_t pieces, bool may_cut_rows, bool rows_first, Plan& plan) {
  const int64_t rows = whole.row_end - whole.row_begin,
                panels = ceil_div(whole.column_end - whole.column_begin, plan.width);
  // Each band of rows packs the panels again.
  const int64_t most_bands = may_cut_rows ? ceil_div(rows, 4 * plan.height) : 1;
  int64_t bands = std::min(rows_first ? pieces : ceil_div(pieces, panels), most_bands);
  if (rows_first) bands = std::max(bands, ceil_div(rows, 512));
  if (!rows_first && 2 * panels >= pieces) bands = 1;
  const int64_t height = round_up(ceil_div(rows, bands), plan.height);
  const int64_t width = std::max<int64_t>(panels / ceil_div(pieces, bands), 1) * plan.width;
  plan.whole_panels &= height >= rows;
  for (int64_t r = whole.row_begin; r < whole.row_end; r += height) {
    for (int64_t c = whole.column_begin; c < whole.column_end; c += width) {
      const Span span{r, std::min(r + height, whole.row_end), c, std::min(c + width, whole.column_end)};
      if (!plan.triangle || r < span.column_end) plan.spans.push_back(span);
    }
  }
}

std::vector<Span> rectangles(const SinkTraits& sink, int64_t rows, int64_t columns) {
  if (!sink.segments) return {{0, rows, 0, columns}};
  const Array& bounds = *sink.segments;
  require(bounds.dtype == Dtype::kInt64 && bounds.contiguous() && bounds.elements() == bounds.size(-2), "bad segments");
  std::vector<Span> squares;
  for (const int64_t* bound = bounds.as<int64_t>(); bound + 1 < bounds.as<int64_t>() + bounds.elements(); ++bound) {
    require(0 <= bound[0] && bound[0] <= bound[1] && bound[1] <= rows, "bad segments");
    if (bound[0] < bound[1]) squares.push_back({bound[0], bound[1], bound[0], bound[1]});
  }
  return squares;
}

}  // namespace

template <class T>
Plan make_plan(const Call& call, const SinkTraits& sink, int threads) {
  using Output = SinkTraits::Output;
  const int64_t rows = sink.transposed ? call.m() : call.n(), columns = sink.transposed ? call.n() : call.m();
  const int64_t d = call.d(), entries = call.batch.entries();
  Plan plan{};
  plan.triangle = call.symmetric() && sink.uses_symmetry;
  plan.layout = choose_layout<T>(rows, columns, d);
  plan.expand = plan.layout == Layout::kAcross && !sink.repeatable && d >= kExpansionWidth &&
                std::min(rows, columns) >= kExpansionSide;
  plan.expand_gradient = call.backward() && plan.expand && d >= kExpandedGradientWidth;
  choose_tile<T>(call, sink, columns, plan);

  const std::vector<Span> wholes = rectangles(sink, rows, columns);
  const auto work_in = [&](const Span& span) {
    return double(span.row_end - span.row_begin) * tile_work(span.column_end - span.column_begin, d) /
           (plan.triangle ? 2 : 1);
  };
  for (const Span& whole : wholes) plan.entry_work += work_in(whole);
  plan.work_per_poll =
      kWorkPerPoll * tile_work(1, d) / tile_work(1, d + kTermWork * std::ssize(call.terms) + sink.pair_work);
  // Loading the points, and backward's three passes, count too.
  const double loading = kEntryWork + 6.0 * (rows + columns) * (d + 8);
  const double cost = (plan.entry_work * (plan.layout == Layout::kAlong ? 2 : 1) + loading) * (call.backward() ? 3 : 1);
  plan.shards = cost * entries < kSerialWork ? 1 : threads;
  plan.by_entry = entries % plan.shards == 0 || entries >= 4 * plan.shards || cost < kSerialWork / 4;

  const bool stores = sink.output == Output::kPerPair && !call.backward();
  const bool may_cut_rows = sink.output != Output::kPerColumn || call.backward();
  // A triangle's spans differ in size, so it takes more of them to balance.
  const int64_t pieces = plan.by_entry ? 1 : (plan.triangle ? 16 : 8) * plan.shards;
  if (!plan.by_entry && plan.layout == Layout::kAcross && (!may_cut_rows || rows < 4 * plan.height)) {
    plan.width = int(std::min<int64_t>(plan.width, round_up(ceil_div(columns, plan.shards), kStrip<T>)));
  }
  if (!plan.by_entry && plan.layout == Layout::kAlong && rows < 4 * plan.height) {
    plan.width = int(std::min<int64_t>(plan.width, round_up(ceil_div(columns, 2 * plan.shards), 4)));
  }
  plan.one_panel = columns <= plan.width;
  plan.whole_panels = true;
  for (const Span& whole : wholes) {
    // Threads that store to different rows do not fault in the same pages.
    cut(whole, int64_t(std::ceil(pieces * (work_in(whole) / plan.entry_work))), may_cut_rows,
        stores && d <= kStoreBoundWidth, plan);
  }
  return plan;
}

template Plan make_plan<float>(const Call&, const SinkTraits&, int);
template Plan make_plan<double>(const Call&, const SinkTraits&, int);

}  // namespace pairkit
