#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/timers.h"
#include "protocol/actions.h"
#include "protocol/admission.h"
#include "protocol/peers.h"

namespace towline::protocol {

/// The destination's side: each get, from its dial to its final status.
class Pulls {
 public:
  struct Request {
    std::string address;
    Tag tag;
    /// Zero waits neither for the peer to start, nor for the key, nor for room.
    Duration timeout{};
    /// False if the caller has given a destination.
    bool into_pool = true;
  };

  /// A get that does not wait has `peer_timeout` to be answered, and then `max_lease` to copy.
  Pulls(Duration peer_timeout, Duration max_lease, Admission& admission, Actions& actions)
      : peer_timeout_(peer_timeout),
        max_lease_(max_lease),
        admission_(admission),
        actions_(actions),
        peers_(actions) {}

  void get(OpId op, Request request, Time now);
  /// Ends the get with `why`, once its copy has stopped. False if there is none, or it is already ending.
  bool fail(OpId op, const Error& why, Time now);
  /// Fails those that have not started to copy.
  void fail_waiting(const Error& why, Time now);

  void on_connected(const std::string& address, SessionId session, wire::Abilities abilities);
  /// Unless the failure is `lasting`, the address is tried again.
  void on_dial_failed(const std::string& address, const Error& why, bool lasting, Time now);
  void on_session_closed(SessionId session, const Error& why, Time now);
  void on_grant(SessionId session, wire::Grant grant, Time now);
  void on_deny(SessionId session, const wire::Deny& deny, Time now);
  void on_room(OpId op);
  void on_ended(OpId op, const Outcome& outcome);

  void tick(Time now);
  Time next_deadline() const { return std::min(timers_.next(), peers_.next_deadline()); }

  bool contains(OpId op) const { return pulls_.contains(op); }
  bool is_copying(OpId op) const { return contains(op) && pulls_.at(op).stage == Stage::kCopying; }
  std::vector<OpId> find(const Filter& filter) const;
  /// The gets that have not ended.
  std::size_t size() const { return pulls_.size() - unfenced_; }

 private:
  enum class Stage : std::uint8_t {
    kConnecting,
    kAsking,
    kAwaitingRoom,
    kCopying,
    kStopping,  ///< It has failed, and its copy has not yet stopped.
    kUnfenced,  ///< The same, but the wait has been reported as too long.
  };
  struct Pull {
    Request request;
    Time deadline;
    Stage stage = Stage::kConnecting;
    SessionId session = 0;
    wire::Grant grant{};
    Outcome outcome{};

    bool waits() const { return request.timeout != Duration::zero(); }
  };

  void ask(OpId op, const Peers::Peer& peer);
  void start(OpId op);
  void finish(OpId op, const Outcome& outcome);
  Error timeout_of(const Pull& pull) const;

  Duration peer_timeout_;
  Duration max_lease_;
  Admission& admission_;
  Actions& actions_;
  Peers peers_;
  std::map<OpId, Pull> pulls_;
  Timers<OpId> timers_;
  std::size_t unfenced_ = 0;
};

}  // namespace towline::protocol
