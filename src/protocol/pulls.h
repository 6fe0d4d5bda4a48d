// Each copy into this node's memory, from its request to its final status: from a peer, or from another item
// of this node.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::pulls {

/// A get, a description, a read or a hop. Unless it waits, it has `peer_timeout` to reach its peer, and then
/// `max_lease`.
void start(State& state, Operation& op);
/// Reads a push, a write or a chunk from the session that announced it.
void fetch(State& state, Operation& op, SessionId session, Time deadline);
/// Gives the operation an item of this node, or copies that to its `out`.
void hand(State& state, Operation& op, Item& item, std::string metadata, Time deadline);
/// Copies a peer's write that came with its payload.
void land(State& state, Operation& op, Session& session, std::string_view payload);
/// Gives a put, a push, a `keep` or an `empty` room in the pool, and copies its source there, if it has one.
void stage(State& state, Operation& op);

/// Where the payload of `manifest` lands in the item. Throws kInvalidArgument unless the two fit.
Layout layout_for(const State& state, const Item& item, const std::shared_ptr<const Manifest>& manifest);

void on_connected(State& state, Operation& op);
/// Unless the failure is lasting, the address is tried again.
void on_unreachable(State& state, Operation& op);
void on_grant(State& state, Session& session, wire::Grant& grant);
void on_ready(State& state, const Session& session, const wire::Ready& ready);
void on_deny(State& state, const Session& session, const wire::Deny& deny);
/// Goes on, if it was waiting for room or for its streams and now has both.
void proceed(State& state, Operation& op);
void on_copied(State& state, Operation& op, const Outcome& outcome);
void on_summed(State& state, Operation& op, const Outcome& outcome, std::uint64_t checksum);
void on_deadline(State& state, Operation& op);

/// Ends the operation with `why`, once its copy has stopped.
void fail(State& state, Operation& op, const Error& why);

}  // namespace towline::protocol::pulls
