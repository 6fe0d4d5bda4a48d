#include "protocol/sessions.h"

#include "base/safeguard.h"
#include "protocol/peer_clock.h"

namespace towline::protocol {
namespace {

constexpr int kBeatsPerTimeout = 5;
constexpr Duration kShortestInterval = std::chrono::milliseconds(10);

}  // namespace

void Sessions::open(SessionId id, Duration their_timeout) {
  const Duration interval = std::max(std::min(timeout_, their_timeout) / kBeatsPerTimeout, kShortestInterval);
  sessions_[id] = {.interval = interval, .heard = context_.now, .next_beat = context_.now + interval};
  beats_.set(id, context_.now + interval);
}

bool Sessions::close(SessionId id) {
  beats_.clear(id);
  return sessions_.erase(id) > 0;
}

void Sessions::heard(SessionId id) {
  if (const auto found = sessions_.find(id); found != sessions_.end()) {
    found->second.heard = context_.now;
    found->second.excused = false;
  }
}

std::optional<SessionId> Sessions::tick() {
  while (const auto id = beats_.pop(context_.now)) {
    Session& session = sessions_.at(*id);
    // A beat this late means that this node stalled, and has not read what the peer sent meanwhile.
    // The peer gets two intervals to be heard: once, so that a node that always runs late still judges.
    if (context_.now - session.next_beat > session.interval && !session.excused &&
        !TOWLINE_WITHOUT(own_stall_allowance)) {
      session.heard = std::max(session.heard, context_.now - timeout_ + 2 * session.interval);
      session.excused = true;
    }
    if (TOWLINE_WITHOUT(silence_verdict)) session.heard = context_.now;
    if (context_.now - session.heard >= timeout_) return id;
    context_.send(*id, wire::Heartbeat{to_wire(context_.now)});
    session.next_beat = std::min(context_.now + session.interval, session.heard + timeout_);
    beats_.set(*id, session.next_beat);
  }
  return std::nullopt;
}

std::optional<SessionId> Sessions::any() const {
  return sessions_.empty() ? std::nullopt : std::optional(sessions_.begin()->first);
}

}  // namespace towline::protocol
