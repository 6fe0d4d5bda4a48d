// The writer's side of writes by address. The target pulls the bytes, under a permit that ends on its own
// clock and is renewed while a write is wanted. So a write can be given up without the target's help.
//
// A session has one permit for all its writes. That is safe as messages keep their order: the target reads
// the Revoke of a write before any renewal that was sent after it.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::writes {

constexpr Duration kPermit = std::chrono::seconds(1);
/// For work that was handed to a GPU or a NIC just before the permit ended.
constexpr Duration kGrace = std::chrono::milliseconds(100);

/// A probe and a note are writes of no bytes.
void start(State& state, Operation& op);
void on_connected(State& state, Operation& op);
void on_written(State& state, Session& session, const wire::Written& written);
void on_deadline(State& state, Operation& op);
/// Ends the write with `why` once nothing more of it can land.
void fail(State& state, Operation& op, const Error& why);

/// kNever while no write is wanted.
Time next_renewal(const Session& session);
/// Returns the end of the new permit, on the target's clock.
std::uint64_t renew(const State& state, Session& session);

}  // namespace towline::protocol::writes
