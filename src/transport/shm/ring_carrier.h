#pragma once

#include "memory/shared_memory.h"
#include "transport/lane.h"

namespace towline {

/// How a reader works a ring. With cores to spare, the source fills slots while the reader empties others.
/// Without, the two ends take turns on one core, which keeps the slot in that core's cache.
enum class Pace : std::uint8_t { kOverlapped, kInTurns };

/// The payload travels through `ring`, which the source makes with `create_ring` and the reader maps.
std::unique_ptr<Carrier> ring_carrier(const BlockingStream& socket, const Signal& stop,
                                      std::shared_ptr<SharedMemory> ring, Pace pace = Pace::kOverlapped);
std::shared_ptr<SharedMemory> create_ring();

}  // namespace towline
