#pragma once

#include "protocol/engine.h"

namespace towline::protocol {

/// Passes a message to the state machine that it concerns. Throws kRefused if it is malformed or out of turn.
void dispatch(Engine& engine, Session& session, wire::Message& message);

}  // namespace towline::protocol
