// What the state machines of one node share.
#pragma once

#include <deque>
#include <functional>
#include <set>

#include "protocol/delivery_table.h"
#include "protocol/lease_table.h"
#include "protocol/op_table.h"
#include "protocol/outbox.h"

namespace towline::protocol {

/// How long a stopped copy may take to leave its buffer before the operation ends in kUnfenced.
constexpr Duration kFenceTimeout = std::chrono::seconds(5);
/// Caps each kind of request that one session has under way.
constexpr std::size_t kMaxRequestsPerSession = std::size_t{1} << 18U;
/// Caps what a node has under way, so that a program that never waits fails before its memory does.
constexpr std::size_t kMaxOperations = std::size_t{1} << 20U;

/// What the protocol asks of the executor. Actions are carried out in order, and the record that one names
/// may have gone or moved on by then.
struct Action {
  enum class Kind : std::uint8_t {
    kDial,          ///< A peer. Answer with `Engine::opened` or `Engine::dial_failed`.
    kHangUp,        ///< A session.
    kExtendPermit,  ///< A session.
    kOpenLease,     ///< Sum the memory if the lease needs that, open it, and send the grant.
    kGrowLease,     ///< More of the lease's item is ready.
    kCloseLease,    ///< Answer with `offers::on_quiet` once no thread reads.
    kStartCopy,     ///< An operation. Answer with `pulls::on_copied` once no thread writes.
    kResumeCopy,    ///< More of its source is ready.
    kStartSum,      ///< Of its destination. Answer with `pulls::on_summed`.
    kStop,          ///< Brings either answer forward.
    kStaged,        ///< The call of a put, a push or a write may return. See `Offer::is_staged`.
    kReport,        ///< Give the status of an operation that goes on: a watch, or one that is unfenced.
    kFinish,        ///< Take the operation, with `Engine::take`, and give its status.
    kEraseSession,  ///< The engine's own.
  };

  Kind kind;
  Id id;
  /// Of a permit. The session may have a later one by now, which must wait for the stops that came before it.
  Time until{};
};

class State {
 public:
  State(const Options& options, std::shared_ptr<Pool> pool);
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void emit(Action::Kind kind, Id id) { actions.push_back({kind, id}); }

  /// Null unless it is open.
  Session* open_session(SessionId id) {
    Session* session = peers.session(id);
    return session != nullptr && session->is_open ? session : nullptr;
  }
  /// Does nothing if the session has ended. If it throws, as when memory is short or the payload's is gone,
  /// no part of the frame has been queued.
  void try_send(SessionId session, wire::Message&& message);
  /// The same for a message without which the session cannot go on.
  void send(SessionId session, wire::Message&& message);
  /// Whether the protocol copies or sums that much by itself, as a thread would cost more.
  bool is_small(const Layout& layout) const {
    return layout.size() <= (layout.device() == kHost ? small_bytes : 0);
  }

  /// An operation of the node's own.
  Operation& begin(Verb verb);
  /// Gives an operation its outcome while threads may still be in its memory. `finish` must follow.
  void fence(Operation& op, const Outcome& outcome);
  /// Ends an operation whose memory nothing is using.
  void finish(Operation& op, const Outcome& outcome);
  /// The same once its children have ended, which the caller brings about.
  void wind_down(Operation& op, const Outcome& outcome) {
    op.children > 0 ? fence(op, outcome) : finish(op, outcome);
  }

  /// Calls `visit` for each id and then `then`, as far as the turn's budget goes, and the rest in later
  /// turns. So no turn grows with the number of records that one event concerns. Sweeps keep their order.
  void sweep(std::vector<Id> ids, std::function<void(Id)> visit, std::function<void()> then = nullptr);
  /// Calls `then` once the sweeps so far are done.
  void later(std::function<void()> then) { sweep({}, nullptr, std::move(then)); }
  /// False if no sweep was left, or no budget.
  bool continue_sweeps();
  bool has_sweeps() const { return !sweeps_.empty(); }
  /// Counts steps of the turn. False if there had been enough.
  bool spend(std::size_t steps = 1) { return std::exchange(budget, budget - std::min(budget, steps)) > 0; }

  const Duration peer_timeout;
  const Duration max_lease;
  const Duration delivery_ttl;
  const bool is_store;
  /// The option `checksum`.
  const bool verifies;
  /// Whether neighbours may read exposed regions directly, and the number that ends that for all when it
  /// rises.
  const bool leases_regions;
  std::uint64_t region_epoch = 1;
  std::uint64_t small_bytes = wire::kMaxInlineBytes;
  /// The timers, deliveries and records of sweeps that one turn handles: a few milliseconds' worth.
  std::size_t steps_per_turn = 1024;

  Time turn_began{};
  Time now{};
  std::size_t budget = 0;
  bool is_closing = false;
  Outbox* outbox = nullptr;
  std::vector<Action> actions;
  std::vector<std::string> warnings;

  TimerHeap timers;
  /// The sessions have a heap of their own, so that no flood of other deadlines comes before a heartbeat.
  TimerHeap heartbeats;
  RegionTable regions;
  ItemTable items;
  PeerTable peers;
  OpTable ops;
  LeaseTable leases;
  DeliveryTable deliveries;

  /// By key, in the order in which they were first received.
  NamedLists<Operation> returned;
  List<Operation> local_watches;
  std::size_t remote_watches = 0;
  /// The sessions that watch this node.
  std::set<SessionId> watchers;
  /// The notes that nobody has taken, and the bytes of those.
  std::vector<Note> notes;
  std::uint64_t note_bytes = 0;
  std::uint64_t last_announcement = 0;
  /// By `Transport`. The second is what has come as inline chunks, which no operation has counted.
  std::array<std::uint64_t, 4> bytes_sent{};
  std::array<std::uint64_t, 4> chunk_bytes{};
  std::uint64_t chunk_bytes_verified = 0;
  std::uint64_t store_reads_found = 0;
  std::uint64_t store_reads_absent = 0;
  std::uint64_t hops_bypassed = 0;
  std::uint64_t pushes_failed = 0;
  std::uint64_t peers_dropped = 0;
  Time next_bypass_warning{};

 private:
  struct Sweep {
    std::vector<Id> ids;
    std::function<void(Id)> visit;
    std::function<void()> then;
    std::size_t done = 0;
  };

  void queue(SessionId session, wire::Message&& message);

  std::deque<Sweep> sweeps_;
  bool is_sweeping_ = false;
};

inline bool is_corrupt(const Outcome& outcome) { return outcome && outcome->code() == Code::kCorrupt; }

inline Error by_the_caller() {
  return make_error(Code::kCancelled, Reason::kByCaller, "cancelled by the caller");
}

inline Error node_is_closed() {
  return make_error(Code::kUnavailable, Reason::kNodeClosed, "the node is closed");
}

}  // namespace towline::protocol
