#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace towline {

/// A node that this node reads from.
struct PeerStats {
  std::string address;
  /// Differs for each process that has listened at the address.
  std::uint64_t incarnation = 0;
  /// "shm", "tcp" or "rdma".
  std::string transport;
  /// What the probes found, and why no faster path is in use.
  std::string reason;
};

/// Counts by name.
using Tally = std::map<std::string, std::uint64_t>;

struct Stats {
  /// "cpu", or such as "cuda:0".
  std::string pool_device;
  bool pool_pinned = false;
  std::uint64_t pool_bytes = 0;
  std::uint64_t pool_bytes_used = 0;
  std::uint64_t pool_largest_gap = 0;
  /// Calls that wait for pool space.
  std::uint64_t pool_waiters = 0;
  /// Resident content that nothing refers to. It is not part of `pool_bytes_used`.
  std::uint64_t cache_items = 0;
  std::uint64_t cache_bytes = 0;
  std::uint64_t evictions = 0;
  /// Caller memory that registrations and operations hold. Overlaps count once.
  std::uint64_t registered_bytes = 0;
  std::uint64_t offers = 0;
  /// Reads of this node's offers that have started and not ended.
  std::uint64_t leases = 0;
  /// Reads by peers that wait for a key.
  std::uint64_t waiting_readers = 0;
  /// This node's own reads that have not ended.
  std::uint64_t gets = 0;
  std::uint64_t pushes = 0;
  /// Pushes to this node that have been announced and not taken, and the takes that wait for one.
  std::uint64_t deliveries = 0;
  std::uint64_t takes = 0;
  std::uint64_t sessions = 0;
  /// Connections that ended without passing the handshake.
  std::uint64_t connections_rejected = 0;
  /// Payload of completed reads, by transport.
  Tally bytes_received;
  /// The same bytes by how they moved: "inline", "mapped", "attach", "cuda_ipc", "ring", "stream", "rdma" or
  /// "rdma_staged".
  Tally bytes_by_route;
  /// The part of them whose checksum was compared.
  std::uint64_t bytes_verified = 0;
  /// All that this node has read over RDMA, by its own NIC.
  Tally bytes_by_nic;
  /// Chains of READs that were in flight when their transfer was stopped, and the queue pairs that were
  /// destroyed because such chains did not finish in time.
  std::uint64_t rdma_reads_abandoned = 0;
  std::uint64_t rdma_pairs_fenced = 0;
  /// Whether these can be used, or why not; and why memory has to be staged.
  std::string rdma;
  std::string cuda;
  /// Failed operations, by the name of their code.
  Tally errors;
  std::vector<PeerStats> peers;
};

}  // namespace towline
