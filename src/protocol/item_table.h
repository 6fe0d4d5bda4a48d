#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/list.h"
#include "memory/manifest.h"
#include "memory/occupancy.h"
#include "memory/pool.h"
#include "memory/range_set.h"
#include "memory/region_table.h"
#include "protocol/admission.h"
#include "protocol/ids.h"

namespace towline::protocol {

struct Delivery;

/// A payload's memory: a caller's tensors, a slot of the pool, or pieces of exposed regions. Operations,
/// leases, deliveries and the tensors that callers got hold it, and it ends with its last holder.
struct Item {
  enum class Kind : std::uint8_t { kTensors, kPooled, kExposed };

  Item(Kind its_kind, std::shared_ptr<const Manifest> its_manifest, Layout its_layout)
      : kind(its_kind), manifest(std::move(its_manifest)), layout(std::move(its_layout)) {}

  const Kind kind;
  Id id = 0;
  std::size_t holders = 1;
  /// Null for pieces.
  std::shared_ptr<const Manifest> manifest{};
  /// For a pooled item, empty until it has room.
  Layout layout{};
  /// Of the payload, or zero while it is not known.
  std::uint64_t checksum = 0;
  /// The bytes at its end that its caller has yet to write.
  std::uint64_t unwritten = 0;
  /// The operation or the lease that waits for its room, or that ends if its region is withdrawn.
  Id user = 0;
  /// For the statistics: the group of the last operation that has left it to a holder, and since when it has
  /// been held.
  std::string group{};
  Time held_since{};

  // Of tensors.
  std::vector<Tensor> tensors{};
  /// Keeps other operations from writing to them, or from lending what this one writes.
  Occupation occupancy{};
  /// The part of them that lies in the pool, if they are offered.
  std::vector<Range> lent{};

  // Of a pooled item.
  Slot slot{};
  bool has_room = false;
  bool is_full = false;
  /// If it is not empty, the item stays in the cache once it is full and has no holder.
  std::string content{};
  List<Delivery> deliveries{};
  /// The operation that copies a push into it.
  OpId fill = 0;
  /// How that push came.
  struct Origin {
    SessionId session = 0;
    std::string_view route{};
  } origin{};

  // Of pieces.
  Right right = Right::kRead;
  /// The withdrawals of regions that wait for it to end.
  std::vector<OpId> withdrawals{};

  /// Among the items of its kind.
  List<Item>::Link link{this};
  List<Item>::Link among_held{this};
  std::unique_ptr<Item> next_in_queue{};

  bool awaits_room() const { return kind == Kind::kPooled && !has_room; }
  std::uint64_t ready() const { return layout.size() - unwritten; }
};

/// A node's items, the room for them in its pool, and the cache of resident content.
class ItemTable {
 public:
  struct Callbacks {
    std::function<void(const std::string& content)> on_evicted;
    /// One of the items that this withdrawal waits for has ended.
    std::function<void(OpId withdrawal)> on_quiet;
  };

  ItemTable(const Options& options, std::shared_ptr<Pool> pool, Callbacks callbacks, const Time& now)
      : now_(now), admission_(options), pool_(std::move(pool)), callbacks_(std::move(callbacks)) {}

  Item& add(std::unique_ptr<Item>&& item);
  /// A pooled item, which asks for room unless it needs no bytes. Throws kPoolFull if it could never fit.
  Item& reserve(std::shared_ptr<const Manifest> manifest, Admission::Request request, Id user);
  /// Holds the item of `content` for a delivery, or reserves one. Throws kInvalidArgument if the content is
  /// known with other tensors.
  Item& acquire(const std::string& content, const std::shared_ptr<const Manifest>& manifest,
                const std::string& key);
  Item* find(Id id) const { return items_.find(id); }

  Item& hold(Item& item);
  void let_go(Item& item);
  /// Items that have ended. Destroying one may run a caller's code, so the executor does it without its lock.
  OwningQueue<Item>& released() { return released_; }

  /// Makes a full item that is held resident, unless the content already is.
  void keep(Item& item, const std::string& content);
  Item* find_resident(const std::string& content) const;
  void count_request(bool is_hit) { ++(is_hit ? hits_ : misses_); }
  /// Forgets the item's content id. Its memory returns with its last holder.
  void evict(Item& item);
  std::vector<Id> with_content() const;

  /// The next item whose request is decided. It has room, or else may have that of the offer `replaced`.
  Item* decide(OpId& replaced);
  Error shortage(const Item& item) const { return admission_.shortage(item.id, lent_.bytes()); }
  Time next_review() const { return admission_.next_review(); }
  /// A later put of its key may have the room of this put's copy.
  void set_offered(const Item& item, OpId put) {
    if (item.slot.length > 0) admission_.set_offered(item.slot, put);
  }

  /// Views of the item's memory. They do not hold a pooled item.
  std::vector<Tensor> tensors_of(const Item& item) const;
  const std::shared_ptr<Pool>& pool() const { return pool_; }
  std::shared_ptr<Pool> take_pool() { return std::move(pool_); }
  const List<Item>& all(Item::Kind kind) const { return by_kind_.at(static_cast<std::size_t>(kind)); }
  /// All but those in the cache that nothing holds.
  const List<Item>& held() const { return held_; }
  /// Whether any slot has been granted.
  bool has_used_pool() const { return has_used_pool_; }
  void report(Stats& stats) const;
  auto largest_holders(std::size_t most) const { return admission_.holders(most, now_); }

 private:
  void forget_content(Item& item);
  void release(Item& item);

  /// The time of the turn.
  const Time& now_;
  Admission admission_;
  std::shared_ptr<Pool> pool_;
  Callbacks callbacks_;
  Slab<Item> items_{kItems};
  std::array<List<Item>, 3> by_kind_;
  List<Item> held_;
  std::unordered_map<std::string, Item*> by_content_;
  /// The pool memory that offers lend without having copied into it.
  RangeSet lent_;
  OwningQueue<Item> released_;
  bool has_used_pool_ = false;
  std::uint64_t evictions_ = 0;
  std::uint64_t hits_ = 0;
  std::uint64_t misses_ = 0;
};

/// Dense tensors in a slot, which may be empty. The first call for a scattered slot maps it, and may throw.
std::vector<Tensor> place(const Manifest& manifest, const Pool& pool, const Slot& slot,
                          const std::shared_ptr<void>& owner = nullptr);

}  // namespace towline::protocol
