#pragma once

#include <deque>
#include <string>
#include <unordered_map>

#include "base/expiring_map.h"
#include "base/named_lists.h"
#include "protocol/hop_watch.h"
#include "protocol/operation.h"

namespace towline::protocol {

/// Longer timeouts of a push are cut to this, so that a tombstone can outlive every push.
constexpr Duration kLongestPush = std::chrono::hours(1);
/// A sender ends its own announcement at its deadline. This much later, it counts as wedged.
constexpr Duration kSenderGrace = std::chrono::seconds(1);

/// One announcement of a push, until its sender settles it.
struct Sender {
  Id id = 0;
  RemoteRequestId name;
  OpId push = 0;
  Timer timer;
  /// Null if the delivery was taken while this announcement was being compared with it.
  Delivery* delivery = nullptr;
  bool is_committed = false;
  /// What it was last told.
  std::optional<wire::Step> step;
  /// The operations that copy from it, and that compare it.
  OpId pull = 0;
  OpId comparison = 0;
  Id relay = 0;
  bool was_copied = false;
  /// The delivery is known to have its bytes, or will once it is ready.
  bool agrees = false;
  List<Sender>::Link link{this};
};

/// This rank's part in passing a push on, from its commitment until its sender settles it. That may be after
/// the delivery has been taken.
struct Relay {
  Id id = 0;
  /// Those of its announcement.
  RemoteRequestId name;
  Id sender = 0;
  OpId push = 0;
  std::uint64_t bytes = 0;
  Time deadline{};
  /// Whom this rank reads from, and how many read from it.
  wire::Upstream upstream;
  std::uint64_t readers = 0;
  /// For the next review.
  Timer timer;
  Duration patience{};
  /// Only the first copy of the push takes part.
  bool is_attached = false;
  Time began{};
  OpId offer = 0;
  OpId hop = 0;
  OpId sample = 0;
  unsigned retries = 0;
  HopWatch watch;
};

/// What has been pushed under one key, from its first announcement until it is taken.
struct Delivery {
  Id id = 0;
  Tag tag;
  std::string content;
  std::shared_ptr<const Manifest> manifest;
  DeliveryState state = DeliveryState::kWaiting;
  Timer timer;
  /// In the order of their arrival. The first that is committed is read from.
  List<Sender> senders;
  std::size_t sender_count = 0;
  /// Where it lands: in an item, or in the `out` of a take. With neither, it is too large for the pool, and
  /// waits for the next take of a reader that polls.
  Item* item = nullptr;
  OpId take = 0;
  Outcome too_large;
  /// A take that it was to land in has ended before it did.
  bool was_displaced = false;
  /// A sender has counted it as delivered, so the failure of another cannot undo it.
  bool is_confirmed = false;
  bool is_marked = false;
  /// If it was taken and given back, the turn of that take. Otherwise zero.
  std::uint64_t returned_turn = 0;

  List<Delivery>::Link by_key{this};
  List<Delivery>::Link by_group{this};
  List<Delivery>::Link by_item{this};
};

/// The deliveries at a node, the takes that wait for them, and how the latest have ended.
class DeliveryTable {
 public:
  /// All that one key has. Deliveries that were given back come first, and at most one other follows.
  struct Line {
    List<Delivery> deliveries;
    List<Operation> takes;
  };

  struct Ending {
    DeliveryState state;
    Outcome why;
  };

  Delivery& add(std::unique_ptr<Delivery> delivery);
  std::unique_ptr<Delivery> take(Delivery& delivery);
  Delivery* find(Id id) const { return deliveries_.find(id); }
  /// Null if the key has neither a delivery nor a take.
  const Line* line(const std::string& key) const;
  /// An empty filter matches all.
  std::vector<Id> find(const Filter& filter) const;
  std::size_t size() const { return deliveries_.size(); }

  void add_take(Operation& take) { lines_[take.tag.key].takes.push_back(take.in_line); }
  void remove_take(Operation& take);

  /// An event only marks the deliveries that it concerns. Each is then moved as far as it can go.
  void mark(Delivery& delivery);
  void mark(const std::string& key);
  Delivery* next_marked();
  bool has_marked() const { return !marked_.empty(); }

  /// Refuses matching pushes for longer than any can last.
  void forbid(const Filter& filter, Time now);
  bool is_forbidden(const Tag& tag, Time now) const;
  DeliveryState state(const std::string& key, Time now) const;

  Slab<Sender> senders{kSenders};
  Slab<Relay> relays{kRelays};
  /// The addresses of other ranks that could not be reached.
  ExpiringMap<bool> dead_ends{std::chrono::minutes(1)};
  /// A sample takes the sender's link from others, so all hops share one pause between those that find
  /// nothing.
  Time next_sample{};
  ExpiringMap<Ending> endings{kMemory};
  /// When a take with an `out` last ended without a delivery.
  ExpiringMap<Time> polls{kMemory};

 private:
  static constexpr Duration kMemory = kLongestPush + std::chrono::minutes(5);

  void tidy(const std::string& key);

  Slab<Delivery> deliveries_{kDeliveries};
  std::unordered_map<std::string, Line> lines_;
  NamedLists<Delivery> by_group_;
  std::deque<Id> marked_;
  ExpiringMap<bool> tombstones_{kMemory};
};

}  // namespace towline::protocol
