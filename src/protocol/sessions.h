// The life of a session: its start, its heartbeats, the verdict on its silence, and its end.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::sessions {

/// `their_timeout` is how long the peer bears this node's silence. `dialled` is null at the acceptor.
Session& open(State& state, SessionId id, Peer* dialled, Duration their_timeout);
void on_timer(State& state, Session& session);
/// Sets the timer to the next heartbeat or renewal of the permit, whichever is first.
void schedule(State& state, Session& session);
/// Ends all that was under way in the session. It is trouble if this node has given up on the peer.
void close(State& state, SessionId id, const Error& why, bool is_trouble);
/// The same, after telling the peer `there`.
void leave(State& state, SessionId id, const Error& here, const Error& there);

/// These two tell the operations that need an address what has become of it.
void on_contact(State& state, const Peer& peer);
void on_unreachable(State& state, const Peer& peer);

/// Why a call by address may not use the session, if its peer is not the one that the call names.
Outcome check_incarnation(const Operation& op, const Session& session);

void count_sent(State& state, SessionId id, std::uint64_t bytes);

}  // namespace towline::protocol::sessions
