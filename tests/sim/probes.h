// Calls that must succeed, if the hosts that they concern have had no trouble of late.
#pragma once

#include "caller.h"

namespace towline::sim {

/// Reads a new item: at once, or if the reader `is_slow`, after the offer's ttl and the peer timeout have
/// passed.
void probe(Caller& reader, Caller& source, bool is_slow);
/// Takes with short deadlines, over and over, an item that may be too large for the pool.
void poll(Caller& reader, Caller& source);
/// Pushes to all hosts, as all of them do at once, an item that may fill their pools.
void join_a_crowd(Caller& caller);

}  // namespace towline::sim
