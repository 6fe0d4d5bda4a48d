#pragma once

#include <map>
#include <set>
#include <vector>

#include "towline/tensor.h"

namespace towline {

/// Tells lists of pages apart by their values, since callers often make the same list anew for each layer.
class PageLists {
 public:
  using List = std::vector<std::int64_t>;

  /// The first list seen that equals the tensor's, or null if it has none.
  const List* first_equal(const Tensor& tensor) {
    if (!tensor.pages) return nullptr;
    const List*& first = known_[tensor.pages.get()];
    if (first == nullptr) first = *distinct_.insert(tensor.pages.get()).first;
    return first;
  }

 private:
  struct ByValues {
    bool operator()(const List* left, const List* right) const { return *left < *right; }
  };

  std::set<const List*, ByValues> distinct_;
  std::map<const List*, const List*> known_;
};

}  // namespace towline
