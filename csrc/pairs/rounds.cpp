#include "pairs/rounds.h"

#include <queue>

namespace pairkit {
namespace {

// About what planning a span and claiming it cost, in the units of tile_work(). More threads do not speed up either.
constexpr double kSpanWork = 2000;

// Spans grow with the square of the shards. Beyond this many, they would cost more than another shard saves.
int64_t worthwhile_shards(double cost, int rounds_per_shard) {
  return int64_t(std::ceil(std::cbrt(cost / (2 * rounds_per_shard * kSpanWork))));
}

// A range, cut as evenly as its grain allows.
struct Blocks {
  int64_t begin, length, grain, count;

  int64_t bound(int64_t block) const {
    if (block == count) return begin + length;
    return begin + std::min((length * block / count + grain / 2) / grain * grain, length);
  }
};

void add_span(const Region& region, int round, int shard, Plan& plan) {
  if (region.rows() > 0 && region.columns() > 0) plan.spans.push_back({region, round, shard});
}

// Gives each game to the shard that has the least to do in that round.
class TournamentRound {
 public:
  TournamentRound(Plan& plan, int round) : plan_(plan), round_(round) {
    for (int shard = 0; shard < plan.shards; ++shard) loads_.push({0, shard});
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
      const auto [load, shard] = loads_.top();
      loads_.pop();
      loads_.push({load + double(region.rows()) * region.columns(), shard});
      add_span(region, round_, shard, plan_);
      if (round_ > 0 && !plan_.triangle) add_span({c, d, a, b}, round_, shard, plan_);
    }
  }

 private:
  using Load = std::pair<double, int>;  // and its shard

  Plan& plan_;
  int round_;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads_;
};

}  // namespace

void cut_in_blocks(const Region& region, bool own_rows, bool own_columns, Grain grain, Plan& plan) {
  int64_t count = plan.shards;
  if (own_rows) count = std::min(count, ceil_div(region.rows(), grain.rows));
  if (own_columns) count = std::min(count, ceil_div(region.columns(), grain.columns));
  if (own_rows && own_columns) count = std::min(count, worthwhile_shards(plan.entry_cost * plan.depth, 1));
  const Blocks rows{region.row_begin, region.rows(), grain.rows, own_rows ? count : 1};
  const Blocks columns{region.column_begin, region.columns(), grain.columns, own_columns ? count : 1};
  for (int round = 0; round < std::min(rows.count, columns.count); ++round) {
    for (int shard = 0; shard < count; ++shard) {
      const int64_t r = (shard + round) % rows.count, c = shard % columns.count;
      add_span({rows.bound(r), rows.bound(r + 1), columns.bound(c), columns.bound(c + 1)}, round, shard, plan);
    }
  }
  plan.shards = int(count);
  plan.owns_rows = own_rows, plan.owns_columns = own_columns;
}

void cut_in_tournament(std::span<const Region> squares, int64_t grain, Plan& plan) {
  double area = 0;
  for (const Region& square : squares) area += double(square.rows()) * square.rows();
  // Squares share no point, so their tournaments share the rounds. A small one is a single game.
  std::vector<Blocks> playing;
  int64_t all_games = 0;
  for (const Region& square : squares) {
    const double share = double(square.rows()) * square.rows() / area;
    const auto deserved =
        std::min(int64_t(std::ceil(8 * plan.shards * share)), worthwhile_shards(share * plan.entry_cost, 2));
    const int64_t games = std::min({int64_t{plan.shards}, deserved, ceil_div(square.rows(), 2 * grain)});
    playing.push_back({square.row_begin, square.rows(), grain, 2 * games});
    all_games += games;
  }
  plan.shards = int(std::clamp<int64_t>(all_games, 1, plan.shards));
  for (int round = 0; !playing.empty(); ++round) {
    TournamentRound games(plan, round);
    for (const Blocks& blocks : playing) games.play(blocks);
    std::erase_if(playing, [&](const Blocks& blocks) { return round + 2 >= blocks.count; });
  }
  plan.owns_rows = plan.owns_columns = true;
}

}  // namespace pairkit
