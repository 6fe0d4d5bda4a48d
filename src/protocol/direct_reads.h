// Small reads by address that a neighbour does by itself, so that this node need not wake.
//
// A neighbour that has read a little of a region is told the region's bounds and the node's epoch. The epoch
// rises whenever a region is withdrawn, and neighbours see it on the lease board. So the reader copies from
// the region by itself, and the bytes count if the epoch is still the same afterwards.
#pragma once

#include "protocol/state.h"
#include "towline/raw.h"

namespace towline::protocol::direct_reads {

/// Caps one such read. The kernel pays by the piece.
constexpr std::uint64_t kMostBytes = wire::kMaxInlineBytes;
constexpr std::size_t kMostPieces = 8;

/// For the source, which is about to serve those pieces to a neighbour.
void lease_region(State& state, const Session& session, const Layout& pieces);
void on_lease(Session& session, const wire::RegionLease& lease);

/// The session in which all pieces can be read directly, or null.
Session* session_for(State& state, const std::string& address, const Pieces& pieces);
/// Copies what has been read to the pieces here. False, and nothing is counted, unless all are host memory
/// that is exposed for writing. Throws if that memory is gone.
bool land(State& state, SessionId id, const Pieces& pieces, const char* bytes);

}  // namespace towline::protocol::direct_reads
