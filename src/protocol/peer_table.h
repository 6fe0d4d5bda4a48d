#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/list.h"
#include "base/timer_heap.h"
#include "protocol/ids.h"
#include "protocol/peer_clock.h"
#include "wire/messages.h"

namespace towline {
class Permit;
}

namespace towline::protocol {

struct Peer;

/// One connection's worth of trust between two processes. Nothing that was granted in it outlasts it.
struct Session {
  SessionId id = 0;
  /// False from its end until all that was under way in it has been told.
  bool is_open = true;
  /// Why it has ended, and whether this node gave up on the peer.
  Outcome ending{};
  bool is_trouble = false;
  /// The address that this node dialled, or null.
  Peer* dialled = nullptr;
  /// The peer's name. An acceptor has none, and cannot read, until the dialer introduces itself.
  std::string address{};
  wire::Abilities abilities{};
  std::uint64_t incarnation = 0;
  /// As in its Welcome.
  std::uint64_t host = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t active_leases = 0;
  std::uint64_t bytes_leased = 0;
  /// What hops have landed from it, also those that have yet to end.
  std::uint64_t relayed_flow = 0;

  // Heartbeats.
  Timer timer{};
  Duration interval{};
  Time heard{};
  Time next_beat{};
  bool is_excused = false;

  // The peer's requests: its leases, its announcements and their relays, the operations that land its writes,
  // and its watches.
  std::unordered_map<wire::RequestId, Id> leases{};
  std::unordered_map<wire::RequestId, Id> senders{};
  std::unordered_map<wire::RequestId, Id> relays{};
  std::unordered_map<wire::RequestId, OpId> landings{};
  std::set<wire::RequestId> watches{};

  // This node's writes by address. The permit has ended by `lapses`, and is renewed while any is wanted.
  PeerClock clock{0, {}};
  Time lapses{};
  std::size_t wanted_writes = 0;
  // A Revoke has had no answer. Renewals would have each further one wait out a permit of its own.
  bool is_revoking = false;
  // The peer's. The executor makes `permit` for the threads that land them.
  Time permitted_until = Time::min();
  std::shared_ptr<Permit> permit{};

  /// The peer's regions that this node may read directly in that epoch, as lengths by address.
  std::map<std::uint64_t, std::uint64_t> leased_regions{};
  std::uint64_t region_epoch = 0;
  std::uint64_t unreported_bytes = 0;

  /// The prepared lists that the acceptor has: their sizes at the dialer, and their pieces at the acceptor.
  std::unordered_map<std::uint64_t, std::size_t> lists_sent{};
  std::unordered_map<std::uint64_t, std::vector<Range>> lists{};
  std::size_t listed_pieces = 0;
};

/// An operation's need of an address. It ends with `PeerUse::link`.
struct PeerUse {
  Peer* peer = nullptr;
  OpId op = 0;
  List<PeerUse>::Link link{this};
};

/// An address that this node calls. While an operation needs it, it is dialled until it answers.
struct Peer {
  Id id = 0;
  std::string address{};
  List<PeerUse> users{};
  /// Null while there is none.
  Session* session = nullptr;
  std::vector<std::string> ranks{};
  bool ranks_later = false;

  bool is_dialing = false;
  /// Why the last dial failed, and whether trying again cannot help.
  Outcome problem{};
  bool is_lasting = false;
  Duration pause{};
  Time retry_at{};
  /// The dials that gets have started without waiting out the pause.
  unsigned early_dials = 0;
  /// For the next dial, or for forgetting the address.
  Timer timer{};

  bool has_named_its_ranks() const { return session != nullptr && !ranks_later; }
  /// Why an operation is still waiting for it.
  Error why_absent() const;
  std::vector<OpId> user_ids() const;
};

/// The addresses that a node calls, and its sessions in both directions.
class PeerTable {
 public:
  PeerTable(TimerHeap& timers, std::function<void(Id peer)> dial) : timers_(timers), dial_(std::move(dial)) {}

  /// Dials at once if there is no session. But gets may be polls, so after a few they wait out the pause.
  Peer& use(PeerUse& use, const std::string& address, OpId op, Time now, bool may_be_a_poll = false);
  Peer* find(const std::string& address) const;
  /// The session that this node has dialled to that address, or null.
  Session* session_to(const std::string& address) const {
    const Peer* peer = find(address);
    return peer != nullptr ? peer->session : nullptr;
  }
  Peer* find_by_id(Id id) const { return peers_.find(id); }
  /// After a failed dial, or the end of its session.
  void retry_later(Peer& peer, Time now);
  void on_timer(Peer& peer, Time now);

  /// With a `peer`, it is the session to that address.
  Session& open(SessionId id, Peer* peer);
  /// Null if it has been erased. It may have ended.
  Session* session(SessionId id);
  void erase(SessionId id);
  std::vector<SessionId> open_sessions() const;

 private:
  void dial(Peer& peer);

  TimerHeap& timers_;
  std::function<void(Id)> dial_;
  Slab<Peer> peers_{kPeers};
  std::unordered_map<std::string, Peer*> by_address_;
  std::unordered_map<SessionId, Session> sessions_;
  /// Most calls name the same ones as the call before.
  mutable Peer* latest_peer_ = nullptr;
  Session* latest_session_ = nullptr;
};

}  // namespace towline::protocol
