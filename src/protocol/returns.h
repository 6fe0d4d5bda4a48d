// Items that a get or a take has used up at their source, and that never reached its caller. Each waits for
// the next call that asks for it.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::returns {

/// Keeps what `received` has received, which is now in `item`. Takes over one hold on that.
void keep(State& state, const Operation& received, Item& item);
/// Gives such an item to a get that its source has not answered. None is given that came from a predecessor
/// of the node that is known to be at the address.
bool serve(State& state, Operation& get);
void drop(State& state, Operation& returned);

}  // namespace towline::protocol::returns
