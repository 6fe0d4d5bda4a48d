// Cancels at other nodes. Each rank is told as soon as it is reached, so a dead one holds up no other.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::cancels {

std::unique_ptr<Operation::Details> details(std::vector<std::string> addresses, Filter filter);

void start(State& state, Operation& op);
void on_connected(State& state, Operation& op);
/// For a session that has ended, or a dial that cannot succeed.
void on_lost(State& state, Operation& op, const std::string& address, const Error& why);
void on_ack(State& state, Operation& op, SessionId session, std::uint64_t count);
void on_deadline(State& state, Operation& op);
void finish(State& state, Operation& op, const Outcome& outcome);

}  // namespace towline::protocol::cancels
