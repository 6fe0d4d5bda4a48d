#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/timers.h"
#include "protocol/context.h"
#include "towline/stats.h"

namespace towline::protocol {

/// Sends heartbeats and judges silence.
class Sessions {
 public:
  Sessions(Duration peer_timeout, Context& context) : timeout_(peer_timeout), context_(context) {}

  /// `their_timeout` is how long the peer bears this node's silence.
  void open(SessionId id, Duration their_timeout);
  bool close(SessionId id);
  void heard(SessionId id);
  void count(SessionId id, std::uint64_t received, std::uint64_t sent) {
    if (!contains(id)) return;
    sessions_.at(id).received += received;
    sessions_.at(id).sent += sent;
  }
  void report(SessionId id, PeerStats& peer) const {
    if (!contains(id)) return;
    peer.bytes_received += sessions_.at(id).received;
    peer.bytes_sent += sessions_.at(id).sent;
  }

  /// Does what is due, and returns at the first session that has been silent for too long.
  std::optional<SessionId> tick();
  Time next_deadline() const { return beats_.next(); }

  bool contains(SessionId id) const { return sessions_.contains(id); }
  std::optional<SessionId> any() const;
  std::size_t size() const { return sessions_.size(); }

 private:
  struct Session {
    Duration interval;
    Time heard;
    Time next_beat;
    bool excused = false;
    std::uint64_t received = 0;
    std::uint64_t sent = 0;
  };

  Duration timeout_;
  Context& context_;
  std::map<SessionId, Session> sessions_;
  Timers<SessionId> beats_;
};

}  // namespace towline::protocol
