// Who hears of this node's events, and which other nodes' events this node hears of.
//
// A watch's status comes once every rank has either subscribed it or proved unreachable, so that its caller
// misses nothing that it causes next. The watch goes on, and dials again after a loss, until it is stopped.
#pragma once

#include "protocol/state.h"
#include "towline/watch.h"

namespace towline::protocol::watches {

/// Caps a node's watches of others, and so those that one peer has here: each is sent every event.
constexpr std::size_t kMaxWatches = 1024;

/// No addresses means this node. `on_event` must not block; an empty address in an event means this node.
std::unique_ptr<Operation::Details> details(const std::vector<std::string>& addresses,
                                            std::function<void(Event)> on_event);

void start(State& state, Operation& op);
/// Follows the ranks as they now stand: for a new session, and for a new roster.
void on_connected(State& state, Operation& op);
/// For a session that has ended, or a failed dial. A lasting failure ends a watch that is still starting.
void on_lost(State& state, Operation& op, const std::string& address, const Error& why, bool is_lasting);
void on_ack(State& state, Operation& op, SessionId session);
void on_notice(State& state, const Session& session, const wire::Notice& notice);
/// Gives the watch its status, unless it has one. That is also what its deadline does.
void report_start(State& state, Operation& op);
void stop(State& state, Operation& op, const Error& why);

void on_subscribe(State& state, Session& session, const wire::Subscribe& subscribe);
/// The loss of a peer stays within this node.
void publish(State& state, const Event& event);

}  // namespace towline::protocol::watches
