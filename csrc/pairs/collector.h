// Owns the partial sums of one shard's contractions, and passes them on before their chains of additions grow
// long.
#pragma once

#include "pairs/contract.h"
#include "pairs/totals.h"

namespace pairkit {

template <class T>
class Collector {
  // Additions to a column's plain sum: up to 16 eps, of the 64 that a gradient may lose.
  static constexpr int kLongestChain = 32;

 public:
  // Totals that are null, or were never opened, are not computed.
  Collector(Totals<T>* rows, Totals<T>* columns, Totals<T>* weights = nullptr)
      : rows_(wanted(rows)), columns_(wanted(columns)), weights_(wanted(weights)) {}

  Totals<T>* rows() const { return rows_; }
  Totals<T>* columns() const { return columns_; }
  bool any() const { return rows_ || columns_ || weights_; }

  // Call before each tile's contraction.
  Partials<T> begin_tile(const Tile<T>& tile) {
    const int additions = tile.layout == Layout::kAcross ? int(ceil_div(tile.rows, kContractRows)) : tile.rows;
    if (columns_ && chain_ > 0 && chain_ + additions > kLongestChain) carry_columns(tile);
    if (columns_ && chain_ == 0) column_sums_.zeroed(column_size(tile) + kLanes<T>);
    chain_ += additions;
    return {rows_ ? row_sums_.reserve(tile.x_count() * tile.d + kLanes<T>) : nullptr, column_sums_.data(),
            weights_ ? weight_sums_.reserve(tile.d + kLanes<T>) : nullptr};
  }

  void end_tile(const Tile<T>& tile, Place at) {
    if (rows_) rows_->add(at, tile.first_row * tile.d, row_sums_.data(), tile.rows * tile.d);
    if (weights_) weights_->add(at, 0, weight_sums_.data(), tile.d);
  }

  void end_panel(const Tile<T>& tile, Place at) {
    if (!columns_ || (chain_ == 0 && !carried_.sums())) return;
    if (carried_.sums()) carry_columns(tile);
    const T* sums = carried_.sums() ? carried_.sums() : column_sums_.data();
    if (tile.layout == Layout::kAcross && tile.d > 1) {
      T* by_column = by_column_.reserve(tile.columns * tile.d);
      transpose_block<T>(sums, tile.ld, tile.d, tile.columns, by_column, tile.d);
      sums = by_column;
    }
    columns_->add(at, tile.first_column * tile.d, sums, tile.columns * tile.d);
    carried_.drop();
    chain_ = 0;
  }

 private:
  static Totals<T>* wanted(Totals<T>* totals) { return totals && *totals ? totals : nullptr; }
  static int64_t column_size(const Tile<T>& tile) {
    return (tile.layout == Layout::kAcross ? tile.ld : tile.columns) * tile.d;
  }

  void carry_columns(const Tile<T>& tile) {
    if (!carried_.sums()) carried_.reset(column_size(tile));
    carried_.add(0, column_sums_.data(), column_size(tile));
    chain_ = 0;
  }

  Totals<T>*rows_, *columns_, *weights_;
  int64_t chain_ = 0;
  Buffer<T> row_sums_, column_sums_, weight_sums_, by_column_;
  CompensatedArray<T> carried_;
};

}  // namespace pairkit
