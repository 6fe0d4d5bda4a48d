#pragma once

#include <optional>

#include "protocol/state.h"

namespace towline::protocol {

/// One node's protocol, with no I/O, thread or clock. In each turn, set the time, report an event, and then
/// carry out `next_action` until there is none. Carrying one out may report further events.
class Engine {
 public:
  /// What a dial has found.
  struct Contact {
    SessionId session = 0;
    wire::Abilities abilities{};
    std::uint64_t incarnation = 0;
    std::vector<std::string> ranks{};
    bool ranks_later = false;
    /// A recent reading of its clock.
    std::uint64_t clock = 0;
    std::uint64_t host = 0;
  };

  Engine(const Options& options, std::shared_ptr<Pool> pool) : state_(options, std::move(pool)) {}

  /// For the executor, which reads the records that actions name and reports to their state machines.
  State& state() { return state_; }
  RegionTable& regions() { return state_.regions; }

  void begin_turn(Time now);
  void set_time(Time now) { state_.now = now; }
  std::optional<Action> next_action();
  /// Removes an operation for which kFinish has come. It keeps its hold on an item that is its result.
  std::unique_ptr<Operation> take(Operation& op);
  /// When `tick` is next needed.
  Time next_deadline() const;
  void tick();

  // What callers ask for.
  /// `memory` is the caller's source or destination, if there is one, and `stages` has it copied into the
  /// pool. Throws, and then takes neither, if the node is closing or too busy, or pieces are not exposed.
  Operation& add(std::unique_ptr<Operation>& op, std::unique_ptr<Item>& memory, bool stages);
  void start(Operation& op);
  /// The same for a withdrawal, once its region has been removed.
  void withdraw(Operation& op, Range removed);
  void on_streams_finished(Operation& op);
  /// The caller of a put has written the first `bytes` of its item.
  void grow(OpId op, std::uint64_t bytes);
  /// Any id may be given.
  void cancel(OpId op, const Error& why);
  /// Cancels `ops` and the deliveries that match, in a sweep, and refuses those that come later. Returns the
  /// number of those deliveries.
  std::size_t cancel(const Filter& filter, const std::vector<OpId>& ops, const Error& why);
  /// Returns the number of items.
  std::size_t clear_cache();
  /// Refuses new work, and cancels all but pushes that has not started to move. Warns of what nobody will
  /// receive.
  void drain();
  /// Ends all sessions and operations.
  void abort();

  // What the network reports.
  void accepted(SessionId session, Duration their_timeout);
  /// The peer of an accepted session can now be read from, and so may push.
  void introduced(SessionId session, std::string address, wire::Abilities abilities);
  void opened(const std::string& address, Contact contact, Duration their_timeout);
  void dial_failed(const std::string& address, const Error& why, bool is_lasting);
  /// Any bytes count as a sign of life, so a long frame cannot hide the heartbeats behind it.
  void heard(SessionId session);
  void received(SessionId session, wire::Message&& message);
  void closed(SessionId session, const Error& why, bool is_trouble = false);

  bool is_open(SessionId session) { return state_.open_session(session) != nullptr; }
  bool is_idle() const;
  void check_open() const;
  void report(Stats& stats) const;
  /// Adds what a session has moved, and what is lent to it.
  void report(SessionId id, PeerStats& peer);

 private:
  bool settle();
  bool settle_admission();
  void on_timer(Id id);
  void on_deadline(Operation& op);
  void on_child_ended(Operation& child);
  void warn_of_losses();

  State state_;
  /// The actions before this one have been handed out.
  std::size_t performed_ = 0;
};

}  // namespace towline::protocol
