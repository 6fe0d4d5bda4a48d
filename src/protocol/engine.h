#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "protocol/admission.h"
#include "protocol/context.h"
#include "protocol/deliveries.h"
#include "protocol/offers.h"
#include "protocol/peers.h"
#include "protocol/pulls.h"
#include "protocol/pushes.h"
#include "protocol/raw_requests.h"
#include "protocol/regions.h"
#include "protocol/remote_cancels.h"
#include "protocol/sessions.h"
#include "protocol/shelf.h"
#include "protocol/tag_index.h"
#include "protocol/watches.h"
#include "protocol/writes.h"
#include "towline/options.h"
#include "towline/stats.h"

namespace towline::protocol {

/// A caller's request for room in the pool.
struct Reservation {
  Use use;
  std::uint64_t bytes;
  Time deadline;
  Tag tag;
  /// True for a put, which may take the room of the offer that it replaces.
  bool replaces = false;
};

/// One node's protocol, with no I/O, thread or clock. Set the time, report an event, then carry out
/// `next_action` until there is none. Carrying one out may report further events.
class Engine {
 public:
  struct Cancelled {
    /// The operations, which may still have to end.
    std::vector<OpId> ops;
    std::size_t deliveries = 0;
  };

  explicit Engine(const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  void set_time(Time now) { context_.now = now; }
  std::optional<Action> next_action();
  /// When `tick` is next needed.
  Time next_deadline() const;
  void tick();

  // Operations, each with an id from `new_id`. They throw kUnavailable once the node closes, or has too many.
  OpId new_id() { return context_.new_id(); }
  /// Answered by `Reserved` or by `Finish`.
  void reserve(OpId op, const Reservation& request);
  /// A `draft` is the reservation into which the item was copied. Throws kCancelled if it has been cancelled.
  void put(OpId op, Offers::Offer offer, OpId draft = 0);
  void push(OpId op, Offers::Offer offer, Pushes::Request request, OpId draft = 0);
  /// An item that was given back serves it, if one was read with the same `content` and fits `out`.
  void get(OpId op, Pulls::Request request, const std::string& content = {}, const Manifest* out = nullptr);
  void take(OpId op, Takes::Take take);
  /// False, and no operation, if the content is not resident.
  bool lookup(OpId op, const std::string& content);
  void count_lookup(bool is_hit) { shelf_.count_request(is_hit); }
  void cancel_at(OpId op, const std::vector<std::string>& addresses, Filter filter, Duration timeout);
  /// No addresses means this node.
  void watch(OpId op, const std::vector<std::string>& addresses);

  // The same by address, in engine_raw.cpp. Memory that is not exposed throws kInvalidArgument.
  RegionTable& regions() { return regions_.table(); }
  void expose(std::vector<MemoryRegion>&& regions);
  MemoryRegion withdraw(OpId op, std::uint64_t address);
  void read(OpId op, std::shared_ptr<const Layout> destination, Pulls::Request request);
  void write(OpId op, std::shared_ptr<const Layout> source, Writes::Request request);
  std::vector<Note> take_notes() { return raw_requests_.take_notes(); }

  // What else callers ask for.
  bool cancel(OpId op, const Error& why);
  /// The filter must name a key or a group.
  Cancelled cancel(const Filter& filter, const Error& why);
  std::vector<OpId> find(const Filter& filter) const { return tags_.find(filter); }
  /// Keeps what a get or a take has received for the next one. The item's id must be a new one.
  void give_back(Returns::Item item);
  /// Gives such an item to a get that still waits for its source, as `get` would have at its start.
  bool serve_waiting(OpId op, const Receipt& asked, const Manifest* out);
  /// Zero unless this node has a session to that address.
  std::uint64_t incarnation_at(const std::string& address) const {
    return peers_.is_connected(address) ? peers_.at(address).contact.incarnation : 0;
  }
  void free_slot(const Slot& slot) { shelf_.free(slot); }
  /// Makes what a reserved slot holds resident.
  void shelve(const std::string& content, std::shared_ptr<const Manifest> manifest, const Slot& slot) {
    shelf_.adopt(content, std::move(manifest), slot);
  }
  void let_go(OpId parcel) { shelf_.let_go(parcel); }
  std::size_t clear_cache() { return shelf_.clear(); }
  DeliveryState state(const std::string& key) const { return deliveries_.state(key); }
  /// Refuses new work, and cancels all but pushes that has not started to move. Warns of what nobody will
  /// receive.
  void drain();
  /// Ends all sessions and operations.
  void abort();

  // What the network reports.
  void accepted(SessionId session, Duration their_timeout) { sessions_.open(session, their_timeout); }
  /// The peer of an accepted session can now be read from, and so may push.
  void introduced(SessionId session, std::string address, wire::Abilities abilities);
  void opened(const std::string& address, Peers::Contact contact, Duration their_timeout);
  void dial_failed(const std::string& address, const Error& why, bool lasting);
  /// Any bytes count as a sign of life, so a long frame cannot hide the heartbeats behind it.
  void heard(SessionId session) { sessions_.heard(session); }
  void received(SessionId session, wire::Message message);
  void closed(SessionId session, const Error& why, bool is_trouble = false);

  // What the transports report.
  void decline(RemoteRequestId claim, const Error& why) { offers_.decline(claim, why); }
  void recalled(RemoteRequestId claim) { offers_.on_recalled(claim); }
  void pull_ended(OpId op, const Outcome& outcome) { pulls_.on_ended(op, outcome); }
  void summed(OpId op, const Outcome& outcome, std::uint64_t sum) { pulls_.on_summed(op, outcome, sum); }

  /// Whether a get has started to copy, and has not been told to stop.
  bool is_copying(OpId op) const { return pulls_.is_copying(op); }
  bool is_lent(RemoteRequestId claim, OpId item) const { return offers_.is_lent(claim, item); }
  Time deadline_of(OpId op) const { return pulls_.deadline_of(op); }
  bool is_open(SessionId session) const { return sessions_.contains(session); }
  bool is_connected(const std::string& address) const { return peers_.is_connected(address); }
  bool is_idle() const {
    return offers_.size() == 0 && pulls_.size() == 0 && remote_cancels_.empty() && regions_.is_idle();
  }
  bool is_closing() const { return closing_; }
  void check_open() const;
  void report(Stats& stats) const;
  /// Adds what a session has moved, and what is lent to it.
  void report(SessionId session, PeerStats& peer) const {
    sessions_.report(session, peer);
    offers_.report(session, peer);
  }
  void count(SessionId session, std::uint64_t received, std::uint64_t sent) {
    sessions_.count(session, received, sent);
  }
  void granted(RemoteRequestId claim, std::uint64_t bytes) { offers_.on_granted(claim, bytes); }

 private:
  struct Pusher {
    std::string address;
    wire::Abilities abilities;
  };

  void check_room() const;
  void warn_of_losses();
  void route(SessionId session, wire::Message& message);
  void on_get(SessionId session, wire::Get get);
  const Pusher& pusher(SessionId session) const;
  void end_session(SessionId session, const Error& here, const Error& there);
  void publish(OpId op, const Tag& tag, OpId draft);
  bool drop_draft(OpId draft);
  void on_contact(const std::set<OpId>& users);
  /// The earliest returned item that a get may have, or null. None is of a predecessor of the node that is
  /// known to be at the address.
  const Returns::Item* returned_for(const Receipt& asked, const Manifest* out) const;
  /// Serves the gets that have waited for this dial, and takes them out of its `users`.
  void serve_after_dial(const std::string& address, std::set<OpId>& users);
  void settle();
  void settle_admission();
  void carry_out(const Admission::Decision& decision);

  Context context_;
  Duration peer_timeout_;
  bool is_store_;
  bool closing_ = false;
  Sessions sessions_;
  Peers peers_;
  Admission admission_;
  Offers offers_;
  Pulls pulls_;
  Pushes pushes_;
  RemoteCancels remote_cancels_;
  Watches watches_;
  Shelf shelf_;
  Deliveries deliveries_;
  /// Those of gets.
  Returns returns_{context_};
  /// By address, the gets for which an item has been returned, until a dial tells who is there.
  struct Retry {
    OpId op;
    Receipt asked;
    std::optional<Manifest> out;
  };
  std::map<std::string, std::vector<Retry>> retries_;
  Regions regions_;
  Writes writes_;
  RawRequests raw_requests_;
  /// Puts and pushes that have their slot and are copying into it.
  std::set<OpId> drafts_;
  /// The reservations that wait for room, with their deadlines.
  std::map<OpId, std::pair<Use, Time>> reservations_;
  TagIndex tags_;
  std::map<SessionId, Pusher> pushers_;
};

}  // namespace towline::protocol
