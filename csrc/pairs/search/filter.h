// Which of a task's rows its mask and its labels let a query find.
#pragma once

#include "pairs/search/tree.h"

namespace pairkit {

class Filter {
 public:
  // No row stands for all of a node's.
  static constexpr uint32_t kVarious = -1;

  // Those that are absent have no data. So has the mask, if the rows that it leaves out are never met.
  void reset(const Matrix& mask, const Matrix& query_labels, const Matrix& row_labels, const Distinct& rows,
             int64_t m) {
    mask_ = mask, query_labels_ = query_labels, row_labels_ = row_labels, rows_ = &rows;
    is_mixed_.clear(), standing_.clear();
    if (!has_labels() || !rows.is_thinned()) return;
    is_mixed_.resize(m);
    for (int64_t place = 0; place < rows.size(); ++place) {
      const int64_t first = rows[place];
      for (int64_t row = first; (row = rows.next_copy(row)) && !is_mixed_[first];)
        is_mixed_[first] = label(row) != label(first);
    }
  }

  template <class T>
  void summarise(const Tree<T>& tree) {
    standing_.resize(2 * tree.root().leaves());
    if (tree.count() > 0) summarise(tree, tree.root());
  }

  // Whether a pair that is met may have to be turned away.
  explicit operator bool() const { return mask_.data || has_labels(); }
  bool has_labels() const { return row_labels_.data; }
  bool has_mixed_rows() const { return !is_mixed_.empty(); }

  int64_t query_label(int64_t query) const { return *query_labels_.row<int64_t>(query); }
  int64_t label(int64_t row) const { return *row_labels_.row<int64_t>(row); }
  bool is_masked(int64_t row) const { return mask_.data && !*mask_.row<uint8_t>(row); }
  // Whether every query may find a distinct row, or one of its copies, unless it is masked.
  bool suits_any_label(int64_t row) const { return !has_labels() || (has_mixed_rows() && is_mixed_[row]); }

  // Of the row itself, and not its copies.
  bool admits(int64_t query, int64_t row) const {
    return !is_masked(row) && !(has_labels() && query_label(query) == label(row));
  }
  bool admits_a_copy(int64_t query, int64_t row) const {
    return (has_mixed_rows() && is_mixed_[row]) || admits(query, row);
  }
  // The next one that the query may find, or 0.
  int64_t next_copy(int64_t query, int64_t row) const {
    while ((row = rows_->next_copy(row)) && !admits(query, row)) continue;
    return row;
  }
  // Of a distinct row that has one.
  int64_t first_copy(int64_t query, int64_t row) const {
    return !has_mixed_rows() || admits(query, row) ? row : next_copy(query, row);
  }

  // A row that is turned away only if all of the node's are.
  uint32_t standing_for(const Node& node) const { return standing_.empty() ? kVarious : standing_[node.number]; }

 private:
  template <class T>
  uint32_t summarise(const Tree<T>& tree, const Node& node) {
    if (node.leaves() > 1)
      return standing_[node.number] = joined(summarise(tree, node.left()), summarise(tree, node.right()));
    const uint32_t *row = tree.numbers() + node.begin * kLeaf,
                   *end = tree.numbers() + std::min(node.end * kLeaf, tree.count());
    uint32_t standing = *row;
    while (++row < end && standing != kVarious) standing = joined(standing, *row);
    return standing_[node.number] = standing;
  }

  uint32_t joined(uint32_t a, uint32_t b) const {
    if (a == kVarious || b == kVarious) return kVarious;
    if (is_masked(a) || is_masked(b)) return is_masked(a) ? b : a;
    return !suits_any_label(a) && !suits_any_label(b) && label(a) == label(b) ? a : kVarious;
  }

  Matrix mask_{}, query_labels_{}, row_labels_{};
  const Distinct* rows_ = nullptr;
  std::vector<bool> is_mixed_;  // for each first row: whether its copies have different labels
  std::vector<uint32_t> standing_;
};

}  // namespace pairkit
