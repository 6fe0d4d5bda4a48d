// The part of an item that a reader has chosen.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::parts {

/// Sets the lease's manifest, layout and checksum. Throws kInvalidArgument if the item has no such part.
void choose(State& state, Lease& lease);

}  // namespace towline::protocol::parts
