// Tensors that are one view under several names, as a model's tied weights are.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "towline/tensor.h"

namespace towline {

/// For each tensor, the index of the first that is the same view. Empty if no two are.
using Ties = std::vector<std::uint32_t>;

Ties ties_of(const std::vector<Tensor>& tensors);

/// False for all but the first name of a view.
inline bool is_first_name(const Ties& ties, std::size_t index) {
  return ties.empty() || ties[index] == index;
}

/// Tells lists of pages apart by their values, since callers often make the same list anew for each layer.
class PageLists {
 public:
  using List = std::vector<std::int64_t>;

  /// The first list seen that equals the tensor's, or null if it has none.
  const List* first_equal(const Tensor& tensor);

 private:
  struct ByValues {
    bool operator()(const List* left, const List* right) const { return *left < *right; }
  };

  std::set<const List*, ByValues> distinct_;
  std::map<const List*, const List*> known_;
};

}  // namespace towline
