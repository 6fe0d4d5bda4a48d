#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/timers.h"
#include "protocol/delivery_state.h"
#include "protocol/ledger.h"
#include "protocol/pulls.h"
#include "protocol/repeats.h"
#include "protocol/returns.h"
#include "protocol/shelf.h"
#include "protocol/takes.h"

namespace towline::protocol {

/// The receiver's side of a push: each key's delivery, from its announcement until it is taken.
///
/// A delivery has one sender for each time that it was announced, and shares its parcel with all deliveries
/// of the same content. Any committed sender of any of them can fill the parcel, so the next steps in if one
/// fails. An event only marks the deliveries that it concerns; `step` then moves each as far as it can go.
/// Without content, only a checksum tells that two senders have the same bytes, so each that was not copied
/// from is compared before it hears of success.
class Deliveries {
 public:
  /// A store takes each delivery of content itself, which leaves that in the cache.
  Deliveries(Duration ttl, bool is_store, Shelf& shelf, Pulls& pulls, Watches& watches, Context& context)
      : ttl_(ttl),
        is_store_(is_store),
        shelf_(shelf),
        pulls_(pulls),
        watches_(watches),
        context_(context),
        takes_(context),
        repeats_(shelf, pulls, context),
        returns_(context) {}

  // From senders. Those for an announcement that has ended change nothing.
  /// Throws kRefused if the request's id is in use.
  void on_announce(SessionId session, wire::Abilities abilities, wire::Announce announce);
  void on_commit(RemoteRequestId claim);
  void on_settle(RemoteRequestId claim, wire::Verdict verdict, const std::string& reason);
  void on_session_closed(SessionId session, const Error& why);

  // From this node.
  void on_room(OpId parcel);
  void on_pull_ended(const Pulls::Ended& ended);
  /// A deadline of now takes only what is ready.
  void take(OpId op, Takes::Take take);
  void fail_take(OpId op, const Error& why);
  /// Makes a delivery that was taken ready again, ahead of any later one of its key.
  void give_back(Returns::Item item);
  /// Ends the deliveries that match, returns their number, and refuses those that come later.
  std::size_t cancel(const Filter& filter, const Error& why);
  /// Refuses new deliveries, and ends all takes and what is neither ready nor landing in a take's `out`.
  void drain(const Error& why);
  void abort(const Error& why);

  /// Moves one marked delivery. `shortage(parcel)` says why it has no room. False if none was marked.
  bool step(const std::function<Error(OpId)>& shortage);
  void tick();
  Time next_deadline() const;

  DeliveryState state(const std::string& key) const;
  std::vector<Event> ready() const;
  const Takes& takes() const { return takes_; }
  std::size_t size() const { return deliveries_.size() + returns_.size(); }

 private:
  struct Sender {
    std::string key;
    OpId push;
    wire::Abilities abilities;
    bool committed;
    /// The earliest that is committed is read from.
    std::uint64_t turn;
    /// What it was last told.
    std::optional<wire::Step> step{};
    /// The copy that reads from it.
    OpId pull = 0;
    bool copied = false;
    /// The delivery is known to have its bytes, or will once it is ready.
    bool agrees = false;
  };
  struct Delivery {
    std::string group;
    std::string content;
    std::shared_ptr<const Manifest> manifest;
    DeliveryState state = DeliveryState::kWaiting;
    std::set<RemoteRequestId> senders{};
    /// Where it lands: a parcel, or else the `out` of this take.
    OpId parcel = 0;
    OpId take = 0;
    /// A sender has counted it as delivered, so the failure of another cannot undo it.
    bool confirmed = false;
  };
  /// A parcel that is not yet full.
  struct Filling {
    std::set<std::string> keys;
    OpId pull = 0;
  };
  struct Copy {
    RemoteRequestId leader;
    std::string key;
    OpId parcel;
  };
  struct Ending {
    DeliveryState state;
    Outcome why;
  };

  // In deliveries.cpp: how they begin and end.
  bool admit(RemoteRequestId claim, wire::Abilities abilities, wire::Announce& announce);
  void place(const std::string& key, Delivery& delivery);
  void displace(const std::string& key, const Error& why);
  void end_returned(const Receipt& receipt, DeliveryState state, const Error& why);
  bool is_cancelled(const std::string& key, const std::string& group) const;
  void confirm(RemoteRequestId claim);
  void drop(RemoteRequestId claim, Trigger trigger, const Outcome& why);
  void detach(RemoteRequestId claim, const Error& why);
  void end(const std::string& key, Trigger trigger, const Outcome& why);
  void leave_parcel(const std::string& key, Delivery& delivery);
  void refuse(RemoteRequestId claim, const Error& why);

  // In deliveries_progress.cpp: how they move.
  bool divert(const std::string& key, Delivery& delivery);
  void start_copy(const std::string& key, Delivery& delivery, RemoteRequestId leader);
  void become_ready(const std::string& key, Delivery& delivery);
  void on_landed(const Copy& copy, const Pulls::Ended& ended);
  void compare_senders(const std::string& key, Repeats::Earlier earlier);
  void on_compared(RemoteRequestId claim, const Outcome& outcome);
  void report(const Delivery& delivery, const std::function<Error(OpId)>& shortage);
  void hand_over(const std::string& key, const Delivery& delivery);
  void hand_over_returned(const std::string& key);
  void adopt(OpId take);
  void label(OpId take, const Delivery& delivery);
  void mark(const Filling& filling);

  Duration ttl_;
  bool is_store_;
  Shelf& shelf_;
  Pulls& pulls_;
  Watches& watches_;
  Context& context_;
  Takes takes_;
  Repeats repeats_;
  Returns returns_;
  std::uint64_t next_turn_ = 0;
  bool closing_ = false;
  std::unordered_map<std::string, Delivery> deliveries_;
  std::unordered_map<std::string, std::set<std::string>> by_group_;
  std::map<RemoteRequestId, Sender> senders_;
  std::unordered_map<SessionId, std::size_t> senders_of_;
  std::unordered_map<OpId, Filling> fillings_;
  std::unordered_map<OpId, Copy> copies_;
  std::deque<std::string> marked_;
  Timers<RemoteRequestId> sender_timers_;
  Timers<std::string> expiries_;
  Ledger<bool> tombstones_;
  Ledger<Ending> endings_;
};

}  // namespace towline::protocol
