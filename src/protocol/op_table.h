#pragma once

#include <array>
#include <string>

#include "base/named_lists.h"
#include "protocol/operation.h"

namespace towline::protocol {

/// A node's operations, by id and by the names that can cancel them.
class OpTable {
 public:
  Operation& add(std::unique_ptr<Operation>&& op);
  /// It must have been given the role kNone.
  std::unique_ptr<Operation> take(Operation& op);

  Operation* find(OpId id) const { return ops_.find(id); }
  /// Null unless it has that role, and no outcome yet.
  Operation* find_live(OpId id, Role role) const {
    Operation* op = find(id);
    return op != nullptr && op->role == role && !op->is_ending() ? op : nullptr;
  }
  /// The filter must name a key or a group. The time does not grow with the operations that do not match.
  std::vector<OpId> find(const Filter& filter) const;
  template <class Fits>
  std::vector<OpId> ids(const Fits& fits) const {
    return ops_.ids(fits);
  }

  void set_role(Operation& op, Role role);
  /// Those that are unfenced do not count.
  std::size_t count(Role role) const { return counts_.at(static_cast<std::size_t>(role)); }
  void set_unfenced(Operation& op);
  std::size_t size() const { return ops_.size(); }

 private:
  Slab<Operation> ops_{kOps};
  std::uint64_t last_turn_ = 0;
  std::array<std::size_t, static_cast<std::size_t>(Role::kNone) + 1> counts_{};
  /// Most operations end before any cancel looks for them, so the latest few are not yet in the indexes.
  List<Operation> recent_;
  std::size_t recent_count_ = 0;
  NamedLists<Operation> by_key_;
  NamedLists<Operation> by_group_;
};

}  // namespace towline::protocol
