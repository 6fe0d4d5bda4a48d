#pragma once

#include <list>

#include "copying.h"
#include "protocol/engine.h"

namespace towline::sim {

using protocol::OpId;

/// Pool memory, which returns to the engine once only the process refers to it.
struct Room {
  Slot slot;
  /// Zero unless it is a parcel's.
  OpId parcel = 0;
};

/// All that a process holds for one operation.
struct Entry {
  std::string_view verb;
  /// From now to the latest that its status may come.
  Duration allowed = 0s;
  std::function<void(const Outcome&, Entry&)> on_finish{};
  /// The source or the destination, and what a native one must look like.
  Span memory{};
  std::shared_ptr<const Manifest> manifest{};
  bool receives = false;
  bool into_pool = false;
  bool needs_permit = false;
  std::shared_ptr<Room> slot{};
  std::shared_ptr<WriteFate> write{};
  std::function<void(const Event&)> on_event{};
  /// No fault of a GPU is aimed at it.
  bool is_spared = false;
  Duration pause{};

  /// For a get or a take: what it gives back if its caller has gone, or its copy of `handed` fails.
  std::shared_ptr<protocol::Receipt> receipt{};
  Span handed{};

  /// Results.
  std::string metadata{};
  std::vector<RankResult> ranks{};

  /// While it waits for a GPU's stream, the actions that would touch its memory are held.
  bool waits = false;
  std::vector<std::function<void()>> held{};
  std::shared_ptr<Copy> copy{};
  std::vector<Loan*> loans{};
  /// The process that it has asked at each address.
  std::map<std::string, std::uint64_t> asked{};
  /// A lease, or a copy out of the pool, may go on until then though its time is up.
  Time extended_until{};
  std::optional<Time> overdue_since{};
  bool has_finished = false;
  bool is_unfenced = false;
};

/// Memory that peers name by address.
struct Exposure {
  std::uint64_t address = 0;
  Span memory{};
  bool is_writable = false;
  bool is_exposed = false;

  Range range() const { return {address, memory.size * kPage}; }
};

/// A node: the real engine, with a clock of its own, and in the place of the runtime the same handling of
/// each action on simulated memory and connections. It checks the promises that concern it after each turn.
class Process {
 public:
  Process(Schedule& schedule, Network& network, Host& host, std::deque<Loan>& loans,
          std::uint64_t incarnation);

  Schedule& schedule() const { return schedule_; }
  Network& network() const { return network_; }
  Host& host() const { return host_; }
  std::uint64_t incarnation() const { return incarnation_; }
  protocol::Engine& engine() { return engine_; }
  Time clock() const;
  bool is_alive() const { return is_alive_; }

  bool is_frozen() const { return schedule_.now() < thaws_at_; }

  /// Runs `event` unless the process has died. One that is frozen runs it when it thaws.
  void later(Duration delay, std::function<void()> event);
  void soon(std::function<void()> event) { later(schedule_.up_to(50us), std::move(event)); }
  /// How long a thread stays inside a gate.
  Duration dwell();
  /// Reports `event` to the engine, and carries out what follows.
  void turn(const std::function<void()>& event);

  // For the caller, in process.cpp.
  /// `announce` tells the engine. If that throws, the operation finishes with the error.
  OpId begin(Entry entry, const std::function<void(OpId)>& announce);
  Span pool_at(const Slot& slot) const {
    Span span{pool_.buffer, 0, slot.length / kPage};
    for (const Range extent : slot.extents()) {
      for (std::uint64_t at = extent.offset; at < extent.end(); at += kPage)
        span.places.push_back(at / kPage);
    }
    return span;
  }
  std::vector<Exposure>& exposures() { return exposures_; }
  std::vector<OpId> operations() const;
  /// Called with each cancel that comes from a peer.
  std::function<void(const protocol::Filter&)> on_cancel;

  // Faults, in process.cpp.
  void freeze(Duration span);
  void stall_a_thread(Duration span) { next_stall_ = span; }
  /// If it is `silent`, as when its host loses power, no peer is told.
  void kill(bool silent);
  /// Kills it once it has closed.
  void close(Duration patience);

  // For the network, in process_sessions.cpp.
  protocol::Peers::Contact accept(End& end);
  void open(End& end, const std::string& address, protocol::Peers::Contact contact);
  void dial_failed(Duration delay, const std::string& address, const Error& why);
  void read_soon(End& end);
  void name_ranks();

  // In process_checks.cpp.
  bool is_at_rest() const;
  /// The operation's time is up.
  void expect_end(OpId op);

 private:
  static constexpr Duration kLongestDwell = 2ms;

  void settle();
  void arm_timer();
  void when_idle(Time deadline, const std::function<void()>& then);

  // In process_sessions.cpp.
  void add_session(End& end);
  void read(End& end);
  void send(protocol::SessionId session, wire::Message message);
  void perform(protocol::Dial& action);
  void perform(protocol::Send& action);
  void perform(protocol::HangUp& action);
  void perform(protocol::Extend& action);

  // In process_actions.cpp.
  void perform(protocol::Reserved& action);
  void perform(protocol::Lend& action);
  void perform(protocol::Recall& action);
  void perform(protocol::StartPull& action);
  void perform(protocol::StopPull& action);
  void perform(protocol::Fill& action);
  void perform(protocol::Hand& action);
  void perform(protocol::HandAgain& action);
  void perform(protocol::Sum& action);
  void perform(protocol::Label& action);
  void perform(protocol::Warn& action);
  void perform(protocol::Open& action);
  void perform(protocol::SendWrite& action);
  void perform(protocol::Results& action);
  void perform(protocol::Notify& action);
  void perform(protocol::Finish& action);
  void perform(protocol::Forget& action);
  template <class Action>
  bool hold(Entry& entry, Action& action);
  void hand(OpId op, Entry& entry);
  void give_back(const Entry& entry, Span memory);
  void extend(Entry& entry, Duration most) const;
  std::string lend(Entry& entry, std::function<void()> on_recalled);
  bool find_destination(OpId op, Entry& entry, const Manifest& manifest);
  void start_copy(OpId op, Entry& entry, End* end, wire::Route route, Loan& loan);

  // In process_checks.cpp.

  void check_message(const End& end, const wire::Message& message);
  void check_verdict(const End& end) const;
  void check_unused(const Slot& slot, OpId except = 0) const;
  void check_sessions() const;
  void check_accounts() const;
  std::uint64_t pages_in_use(OpId except = 0) const;

  Schedule& schedule_;
  Network& network_;
  Host& host_;
  /// Those of all processes. A payload on the wire is a loan's number.
  std::deque<Loan>& loans_;
  const std::uint64_t incarnation_;
  const Duration clock_offset_;
  const double clock_drift_;
  bool is_alive_ = true;
  bool is_closing_ = false;
  bool has_named_ranks_;
  /// The latest freeze, and the end of the one before.
  Time froze_at_{};
  Time thaws_at_{};
  Time thawed_before_{};
  Duration next_stall_{};
  /// Until then a stalled thread may keep a status waiting.
  Time stalled_until_{};
  Time timer_ = kNever;

  protocol::Engine engine_;
  Span pool_;
  std::list<std::shared_ptr<Room>> slots_;
  std::vector<Exposure> exposures_;
  std::map<OpId, Entry> entries_;
  std::map<protocol::SessionId, End*> sessions_;
  protocol::SessionId last_session_ = 0;
  std::map<protocol::RemoteRequestId, Loan*> lent_;
};

}  // namespace towline::sim
