#include "protocol/direct_reads.h"

#include <cstring>

#include "base/safeguard.h"
#include "memory/copy_guard.h"

namespace towline::protocol::direct_reads {
namespace {

constexpr std::size_t kMostRegions = 4096;

bool is_leased(const Session& session, Range piece) {
  const auto after = session.leased_regions.upper_bound(piece.offset);
  if (after == session.leased_regions.begin()) return false;
  return Range{std::prev(after)->first, std::prev(after)->second}.contains(piece) ||
         TOWLINE_WITHOUT(direct_read_bounds_check);
}

}  // namespace

void lease_region(State& state, const Session& session, const Layout& pieces) {
  if (!state.leases_regions || !state.is_small(pieces) || pieces.extents().size() > kMostPieces) return;
  const MemoryRegion* told = nullptr;
  for (const Range piece : pieces.extents()) {
    const MemoryRegion* region = state.regions.exposed_at(piece, Right::kRead);
    if (region != nullptr && std::exchange(told, region) != region)
      state.send(session.id, wire::RegionLease{region->addresses, state.region_epoch});
  }
}

void on_lease(Session& session, const wire::RegionLease& lease) {
  const bool is_new_epoch = std::exchange(session.region_epoch, lease.epoch) != lease.epoch;
  if (is_new_epoch || session.leased_regions.size() >= kMostRegions) session.leased_regions.clear();
  std::uint64_t& length = session.leased_regions[lease.region.offset];
  length = std::max(length, lease.region.length);
}

Session* session_for(State& state, const std::string& address, const Pieces& pieces) {
  Session* session = state.verifies || state.is_closing ? nullptr : state.peers.session_to(address);
  if (session == nullptr) return nullptr;
  for (std::size_t at = 0; at < pieces.lengths.size(); ++at) {
    if (!is_leased(*session, {pieces.there[at], pieces.lengths[at]})) return nullptr;
  }
  return session;
}

bool land(State& state, SessionId id, const Pieces& pieces, const char* bytes) {
  Session* session = state.open_session(id);
  if (session == nullptr) return false;
  std::uint64_t total = 0;
  for (std::size_t at = 0; at < pieces.lengths.size(); total += pieces.lengths[at++]) {
    const MemoryRegion* region =
        state.regions.exposed_at({pieces.here[at], pieces.lengths[at]}, Right::kWrite);
    if (region == nullptr || region->device != kHost) return false;
  }
  run_guarded(kNever, [&] {
    for (std::size_t at = 0, done = 0; at < pieces.lengths.size(); done += pieces.lengths[at++]) {
      std::memcpy(reinterpret_cast<char*>(pieces.here[at]), bytes + done, pieces.lengths[at]);
    }
  });
  session->bytes_received += total;
  session->unreported_bytes += total;
  return true;
}

}  // namespace towline::protocol::direct_reads
