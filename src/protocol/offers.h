#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/timers.h"
#include "memory/range_set.h"
#include "protocol/context.h"
#include "towline/stats.h"

namespace towline::protocol {

/// The source's side: the table of items, the readers that wait for them, and their leases.
///
/// An item has at most as many leases as it has readers left, so further readers wait, and step in if a read
/// fails. An item's operation ends only when all of its leases have been recalled.
class Offers {
 public:
  struct Offer {
    Tag tag;
    std::uint64_t readers = 1;
    Duration ttl{};
    /// The pool memory that it lends without having copied into it, and that which it copied into.
    std::vector<Range> lent{};
    Slot copy{};
    /// The item of a push or a write is read by its id, not its key, and has no ttl.
    bool is_push = false;
  };

  Offers(Duration max_lease, Context& context) : max_lease_(max_lease), context_(context) {}

  void put(OpId op, Offer offer);
  /// Makes an item for one reader, and lends it. It ends with that lease.
  void lend_once(OpId op, RemoteRequestId claim, wire::Abilities abilities, Selection select = {});
  /// Ends the item with `why`, and revokes its leases. False if there is none, or it is already ending.
  bool withdraw(OpId op, const Outcome& why);
  /// Withdraws the open offer of `key`, if there is one, for a later put.
  void supersede(const std::string& key);
  /// Starts no further reads of puts. Each ends with `why` unless the reads under way use up its readers.
  void retire_all(const Error& why);

  /// These two throw kRefused if the request's id is in use.
  void check_unused(RemoteRequestId claim) const;
  void on_get(SessionId session, wire::Get get);
  void on_release(SessionId session, const wire::Release& release);
  void on_session_closed(SessionId session);
  /// Ends a lease whose grant could not be made. It uses up no reader.
  void decline(RemoteRequestId claim, const Error& why);
  void on_recalled(RemoteRequestId claim);
  void on_granted(RemoteRequestId claim, std::uint64_t bytes) { readers_.at(claim).bytes = bytes; }
  void report(SessionId session, PeerStats& peer) const {
    for (auto at = readers_.lower_bound({session, 0}); at != readers_.end() && at->first.session == session;
         ++at) {
      if (at->second.stage != Stage::kLeased) continue;
      ++peer.leases;
      peer.bytes_leased += at->second.bytes;
    }
  }

  void tick();
  Time next_deadline() const { return std::min(item_timers_.next(), lease_timers_.next()); }

  /// Whether a `Lend` still stands.
  bool is_lent(RemoteRequestId claim, OpId item) const {
    return items_.contains(item) && items_.at(item).leases.contains(claim);
  }
  /// What a reader has leased, or zero.
  OpId item_of(RemoteRequestId claim) const { return readers_.contains(claim) ? readers_.at(claim).item : 0; }
  /// The keys of the puts that still wait for a reader, oldest first.
  std::vector<std::string> unread() const;
  /// The items whose operations have not ended.
  std::size_t size() const { return items_.size() - unfenced_; }
  std::size_t leases() const { return lease_count_; }
  std::size_t waiting_readers() const { return waiting_count_; }
  /// Memory that several offers lend counts once.
  std::uint64_t lent_bytes() const { return lent_.bytes(); }
  bool is_open(OpId op) const { return items_.contains(op) && items_.at(op).phase == Phase::kOpen; }
  /// The key of an item.
  const std::string& key_of(OpId op) const { return items_.at(op).offer.tag.key; }

 private:
  enum class Phase : std::uint8_t {
    kOpen,      ///< Grants leases.
    kRetired,   ///< Lets its leases finish.
    kEnding,    ///< Waits for its recalls.
    kUnfenced,  ///< The same, but the wait has been reported as too long.
  };
  struct Item {
    Offer offer;
    std::string name;
    Phase phase = Phase::kOpen;
    Outcome outcome{};
    std::set<RemoteRequestId> leases{};
    std::size_t recalls = 0;
    bool is_lent_once = false;
    bool is_for_anybody = false;
  };
  enum class Stage : std::uint8_t { kWaiting, kLeased, kRecalled };
  struct Reader {
    std::string name;
    wire::Abilities abilities;
    Selection select;
    std::uint64_t turn;
    Stage stage = Stage::kWaiting;
    OpId item = 0;
    std::uint64_t bytes = 0;
  };

  void serve(const std::string& name);
  void stop_waiting(RemoteRequestId claim);
  void recall(RemoteRequestId claim, bool was_consumed = false);
  void end_claim(RemoteRequestId claim, bool consumed);
  void retire(OpId op, const Error& why);
  void end(OpId op, Outcome outcome);
  void unlist(OpId op);
  void finish_if_quiet(OpId op);
  void deny(RemoteRequestId claim, Code code, std::string reason);
  void erase(RemoteRequestId claim);

  Duration max_lease_;
  Context& context_;
  std::map<OpId, Item> items_;
  std::unordered_map<std::string, OpId> open_;
  std::map<RemoteRequestId, Reader> readers_;
  std::unordered_map<std::string, std::map<std::uint64_t, RemoteRequestId>> queues_;
  std::unordered_map<SessionId, std::size_t> claims_of_;
  Timers<OpId> item_timers_;
  Timers<RemoteRequestId> lease_timers_;
  std::uint64_t next_turn_ = 0;
  RangeSet lent_;
  std::size_t lease_count_ = 0;
  std::size_t waiting_count_ = 0;
  std::size_t unfenced_ = 0;
};

}  // namespace towline::protocol
