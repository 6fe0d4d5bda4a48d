#pragma once

#include <string>
#include <unordered_map>

#include "base/list.h"

namespace towline {

/// A `List` for each name, such as a key or a group. A name is kept until its last record is removed.
template <class Record>
class NamedLists {
 public:
  /// Makes the list if need be.
  List<Record>& operator[](const std::string& name) { return lists_[name]; }

  /// Null if the name has none.
  const List<Record>* find(const std::string& name) const {
    const auto found = lists_.find(name);
    return found == lists_.end() ? nullptr : &found->second;
  }

  // NOLINTNEXTLINE(readability-redundant-typename): Clang 14 needs it.
  void remove(const std::string& name, typename List<Record>::Link& link) {
    link.unlink();
    if (const auto found = lists_.find(name); found != lists_.end() && found->second.empty())
      lists_.erase(found);
  }

  bool empty() const { return lists_.empty(); }

 private:
  std::unordered_map<std::string, List<Record>> lists_;
};

}  // namespace towline
