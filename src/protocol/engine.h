#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "protocol/actions.h"
#include "protocol/admission.h"
#include "protocol/offers.h"
#include "protocol/pulls.h"
#include "protocol/sessions.h"
#include "towline/options.h"
#include "towline/stats.h"

namespace towline::protocol {

/// One node's protocol, with no I/O, thread or clock. Set the time, report an event, then carry out
/// `next_action` until there is none. Carrying one out may report further events.
class Engine {
 public:
  explicit Engine(const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  void set_time(Time now) { now_ = now; }
  std::optional<Action> next_action();
  /// When `tick` is next needed.
  Time next_deadline() const;
  void tick();

  // What callers ask for. The first three throw kUnavailable once the node closes.
  /// Answered by `Reserved` or by `Finish`.
  void reserve(OpId op, Admission::Request request);
  /// A `draft` is the reservation into which the item was copied. Throws kCancelled if it has been cancelled.
  void put(OpId op, Offers::Offer offer, OpId draft = 0);
  void get(OpId op, Pulls::Request request);
  bool cancel(OpId op, const Error& why);
  std::vector<OpId> find(const Filter& filter) const;
  void free_slot(Range slot) { admission_.free(slot.offset); }
  /// Refuses new work, and cancels all that has not started to move.
  void drain();
  /// Ends all sessions and operations.
  void abort();

  // What the network reports.
  void accepted(SessionId session, Duration their_timeout);
  void opened(const std::string& address, SessionId session, Duration their_timeout,
              wire::Abilities abilities);
  void dial_failed(const std::string& address, const Error& why, bool lasting);
  /// Any bytes count as a sign of life, so a long frame cannot hide the heartbeats behind it.
  void heard(SessionId session) { sessions_.heard(session, now_); }
  void received(SessionId session, wire::Message message);
  void closed(SessionId session, const Error& why);

  // What the transports report.
  void recalled(Claim claim) { offers_.on_recalled(claim); }
  void pull_ended(OpId op, const Outcome& outcome) { pulls_.on_ended(op, outcome); }

  /// Whether a get has started to copy, and has not been told to stop.
  bool is_copying(OpId op) const { return pulls_.is_copying(op); }
  bool is_idle() const { return offers_.size() == 0 && pulls_.size() == 0; }
  void check_open() const;
  void report(Stats& stats) const;

 private:
  void end_session(SessionId session, const Error& here, const Error& there);
  void settle_admission();

  Time now_{};
  Duration peer_timeout_;
  bool closing_ = false;
  Actions actions_;
  Sessions sessions_;
  Admission admission_;
  Offers offers_;
  Pulls pulls_;
  /// Puts that have their slot and are copying into it.
  std::map<OpId, Tag> drafts_;
};

}  // namespace towline::protocol
