#pragma once

#include "protocol/state.h"

namespace towline::protocol {

/// Says what holds a node's memory: the largest slots of its pool, and the largest groups.
void report_holders(const State& state, Stats& stats);

}  // namespace towline::protocol
