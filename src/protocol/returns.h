#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/timers.h"
#include "protocol/context.h"

namespace towline::protocol {

/// What a get or a take has received.
struct Receipt {
  /// Empty for a take.
  std::string address{};
  Tag tag{};
  std::string content{};
  Selection select{};
  /// How long the item waits if it is given back.
  Duration ttl{};
  /// The operation that first received it. Items of one key leave in this order.
  OpId turn = 0;
  std::shared_ptr<const Manifest> manifest{};
  /// Its source offers it to anybody. It is not kept, as it would hide a later version of that offer.
  bool is_for_anybody = false;
  /// Of the node that a get has read it from.
  std::uint64_t incarnation = 0;
};

/// Items that were used up at their source and never reached their caller, until the next call for each.
/// Each is an operation of the node's own, which holds its memory and ends when the item leaves.
class Returns {
 public:
  struct Item {
    OpId op;
    std::shared_ptr<const Receipt> receipt;
  };

  explicit Returns(Context& context) : context_(context) {}

  void add(Item item);
  /// The earliest item of `key` that `suits` accepts, or null.
  const Item* first(const std::string& key, const std::function<bool(const Receipt&)>& suits = {}) const;
  /// Passes an item to `op`, whose copy the caller must have `Pulls` adopt.
  void hand(const Item& item, OpId op);

  /// These two drop items, and say which.
  std::vector<Item> drop(const Filter& filter);
  std::optional<Item> drop_expired();

  Time next_deadline() const { return expiries_.next(); }
  std::vector<Item> all() const;
  std::size_t size() const { return items_.size(); }

 private:
  using Place = std::pair<std::string, OpId>;

  Item remove(const Place& place);

  Context& context_;
  std::map<Place, Item> items_;
  Timers<Place> expiries_;
};

}  // namespace towline::protocol
