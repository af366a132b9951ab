#include "pairs/rounds.h"

#include <queue>
#include <ranges>

namespace pairkit {
namespace {

// About what planning a span and claiming it cost, in the units of tile_work(). More threads do not speed up either.
constexpr double kSpanWork = 2000;

// Spans grow with the square of the shards. Beyond this many, they would cost more than another shard saves.
int64_t worthwhile_shards(double cost, int rounds_per_shard) {
  return int64_t(std::ceil(std::cbrt(cost / (2 * rounds_per_shard * kSpanWork))));
}

double area_of(const Region& region) { return double(region.rows()) * double(region.columns()); }

// The games that a region deserves in each round. A small one among many is a single game.
int64_t deserved_games(double share, const Plan& plan) {
  return std::min(int64_t(std::ceil(8 * plan.shards * share)), int64_t{plan.shards});
}

double area_of(std::span<const Region> regions) {
  double area = 0;
  for (const Region& region : regions) area += area_of(region);
  return area;
}

// A range, cut as evenly as its grain allows.
struct Blocks {
  int64_t begin, length, grain, count;

  int64_t bound(int64_t block) const {
    if (block == count) return begin + length;
    return begin + std::min((length * block / count + grain / 2) / grain * grain, length);
  }
};

// Gives each game to the shard that has the least to do in that round.
class Round {
 public:
  Round(Plan& plan, int round) : plan_(plan), round_(round) {
    for (int shard = 0; shard < plan.shards; ++shard) loads_.push({0, shard});
  }

  // Each block of columns meets its block of rows.
  void meet(const Blocks& rows, const Blocks& columns) {
    for (int64_t game = 0; game < std::max(rows.count, columns.count); ++game) {
      const int64_t r = (game + round_) % rows.count, c = game % columns.count;
      const Region region{rows.bound(r), rows.bound(r + 1), columns.bound(c), columns.bound(c + 1)};
      add_span(region, least_busy(region));
    }
  }

  // One block stays in its seat while the others circle. Seats are numbered so that round 0 pairs neighbors, which
  // then play as one square, diagonal and all.
  void play(const Blocks& blocks) {
    const int64_t games = blocks.count / 2, circle = blocks.count - 1;
    const auto block_at = [&](int64_t seat) { return seat < games ? 2 * seat : 2 * (circle - seat) + 1; };
    for (int64_t game = 0; game < games; ++game) {
      const int64_t one = block_at((round_ + game) % circle);
      const int64_t other = block_at(game == 0 ? circle : (round_ + circle - game) % circle);
      const int64_t low = std::min(one, other), high = std::max(one, other);
      const int64_t a = blocks.bound(low), b = blocks.bound(low + 1), c = blocks.bound(high),
                    d = blocks.bound(high + 1);
      const Region region = round_ == 0 ? Region{a, d, a, d} : Region{a, b, c, d};
      const int shard = least_busy(region);
      add_span(region, shard);
      if (round_ > 0 && !plan_.triangle) add_span({c, d, a, b}, shard);
    }
  }

 private:
  int least_busy(const Region& taking) {
    const auto [load, shard] = loads_.top();
    loads_.pop();
    loads_.push({load + area_of(taking), shard});
    return shard;
  }

  void add_span(const Region& region, int shard) {
    if (!region.is_empty()) plan_.spans.push_back({region, round_, shard});
  }

  using Load = std::pair<double, int>;  // and its shard

  Plan& plan_;
  int round_;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads_;
};

}  // namespace

void cut_in_blocks(std::span<const Region> regions, bool own_rows, bool own_columns, Grain grain, Plan& plan) {
  const double area = area_of(regions);
  std::vector<std::pair<Blocks, Blocks>> playing;
  int64_t all_games = 0;
  for (const Region& region : regions | std::views::reverse) {
    const double share = area_of(region) / area;
    int64_t games = deserved_games(share, plan);
    if (own_rows) games = std::min(games, ceil_div(region.rows(), grain.rows));
    if (own_columns) games = std::min(games, ceil_div(region.columns(), grain.columns));
    if (own_rows && own_columns) games = std::min(games, worthwhile_shards(share * plan.entry_cost * plan.depth, 1));
    playing.push_back({{region.row_begin, region.rows(), grain.rows, own_rows ? games : 1},
                       {region.column_begin, region.columns(), grain.columns, own_columns ? games : 1}});
    all_games += games;
  }
  plan.shards = int(std::clamp<int64_t>(all_games, 1, plan.shards));
  for (int round = 0; !playing.empty(); ++round) {
    Round games(plan, round);
    for (const auto& [rows, columns] : playing) games.meet(rows, columns);
    std::erase_if(playing,
                  [&](const auto& both) { return round + 1 >= std::min(both.first.count, both.second.count); });
  }
  plan.owns_rows = own_rows, plan.owns_columns = own_columns;
}

void cut_in_tournament(std::span<const Region> squares, int64_t grain, Plan& plan) {
  const double area = area_of(squares);
  // Squares share no point, so their tournaments share the rounds.
  std::vector<Blocks> playing;
  int64_t all_games = 0;
  for (const Region& square : squares | std::views::reverse) {
    const double share = area_of(square) / area;
    const int64_t games = std::min({deserved_games(share, plan), worthwhile_shards(share * plan.entry_cost, 2),
                                    ceil_div(square.rows(), 2 * grain)});
    playing.push_back({square.row_begin, square.rows(), grain, 2 * games});
    all_games += games;
  }
  plan.shards = int(std::clamp<int64_t>(all_games, 1, plan.shards));
  for (int round = 0; !playing.empty(); ++round) {
    Round games(plan, round);
    for (const Blocks& blocks : playing) games.play(blocks);
    std::erase_if(playing, [&](const Blocks& blocks) { return round + 2 >= blocks.count; });
  }
  plan.owns_rows = plan.owns_columns = true;
}

}  // namespace pairkit
