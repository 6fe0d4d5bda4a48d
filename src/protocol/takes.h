// The takes that wait for their deliveries, first come first served.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::takes {

/// One that does not wait takes only what is ready.
void start(State& state, Operation& op);
/// The first take that suits the delivery, if that is the next of its key. Those before it that do not suit
/// are failed, as far as the turn's budget goes.
Operation* first(State& state, Delivery& delivery);
/// Ends the take's wait, as it is about to get that delivery.
void assign(State& state, Operation& take, const Delivery& delivery);
/// The take's deadline, with time for the copy of a delivery that has come at the last moment.
Time stretched(const State& state, const Operation& take);

void on_deadline(State& state, Operation& op);
void fail(State& state, Operation& op, const Error& why);
void fail_all(State& state, const std::string& key, const Error& why);

}  // namespace towline::protocol::takes
