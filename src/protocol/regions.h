#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "base/timers.h"
#include "memory/region_table.h"
#include "protocol/context.h"

namespace towline::protocol {

/// The memory that peers may name by address, and the operations that are using it.
class Regions {
 public:
  explicit Regions(Context& context) : context_(context) {}

  RegionTable& table() { return table_; }
  const RegionTable& table() const { return table_; }

  /// Returns the operations that have lost their memory, for the caller to stop. `op` finishes once they have
  /// let go of it.
  std::vector<OpId> withdraw(OpId op, Range removed);

  /// Throws kInvalidArgument unless all of `layout` is exposed for that right. `whose` is for the message.
  void use(OpId op, std::shared_ptr<const Layout> layout, Right right, std::string_view whose);
  /// For any operation that is forgotten.
  void release(OpId op);

  void tick();
  Time next_deadline() const { return timers_.next(); }
  bool is_idle() const { return fences_.empty(); }

 private:
  struct User {
    std::shared_ptr<const Layout> layout;
    Right right;
  };

  void end_fence(OpId op, Outcome outcome);

  Context& context_;
  RegionTable table_;
  std::map<OpId, User> users_;
  /// For each withdrawal, the users that it waits for.
  std::map<OpId, std::set<OpId>> fences_;
  Timers<OpId> timers_;
};

}  // namespace towline::protocol
