#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace towline {

/// A node with which this node has a session, in either direction or both.
struct PeerStats {
  std::string address;
  /// Differs for each process that has listened at the address. Zero if the peer has only read.
  std::uint64_t incarnation = 0;
  /// "shm", "tcp" or "rdma".
  std::string transport{};
  /// What the probes found, and why no faster path is in use.
  std::string reason{};
  /// Whether its TCP connections use TLS. Shared memory and RDMA are never encrypted.
  bool encrypted = false;
  /// Payload of the completed transfers of its open sessions.
  std::uint64_t bytes_received = 0;
  std::uint64_t bytes_sent = 0;
  /// Its reads of this node that have started and not ended, and their payload.
  std::uint64_t leases = 0;
  std::uint64_t bytes_leased = 0;
};

/// One slot of the pool that cannot be evicted.
struct HolderStats {
  /// "offer", "received", "kept" or "tensor".
  std::string use;
  /// Empty for a tensor from `Node::empty`.
  std::string key;
  std::uint64_t bytes = 0;
  /// Since the slot was taken.
  double seconds = 0;
  /// That of the call or the delivery that holds it, or held it last. It may be empty.
  std::string group{};
};

/// The memory that the calls and deliveries of one group hold, in the pool or of the caller.
struct GroupStats {
  std::string group;
  std::uint64_t items = 0;
  std::uint64_t bytes = 0;
  /// The age of the oldest item.
  double seconds = 0;
};

/// One way in which transfers to this node have been slower than the hardware allows.
struct FallbackStats {
  std::uint64_t bytes = 0;
  /// The warning with the cause and the cure, or empty.
  std::string detail;
};

/// A port that RDMA uses, as it was when the node started.
struct NicStats {
  std::string name;
  /// "InfiniBand", "RoCE v1" or "RoCE v2".
  std::string kind{};
  /// Zero if that is unknown.
  unsigned gigabits = 0;
  unsigned gid_index = 0;
  std::string gid{};
};

/// How long operations took from their call to their success.
struct Durations {
  static constexpr auto kBounds =
      std::to_array<double>({1e-5,  2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,
                             0.025, 0.05,   0.1,  0.25, 0.5,    1,    2.5,  5,      10,   30});

  /// Those that took more seconds than the bound before, up to their own. The last has no bound.
  std::array<std::uint64_t, kBounds.size() + 1> counts{};
  double seconds = 0;
};

/// Counts by name.
using Tally = std::map<std::string, std::uint64_t>;

/// A copy of a node's state at one moment. Later releases may add members anywhere.
struct Stats {
  std::string version;
  std::string address;
  /// The option of that name: which setting of the program gives the host in `address`. It may be empty.
  std::string address_setting;
  std::uint64_t incarnation = 0;
  /// In seconds.
  double uptime = 0;
  std::vector<std::string> ranks;
  /// True if it has `allow_anonymous` and no token.
  bool open_to_anyone = false;
  /// "cpu", or such as "cuda:0".
  std::string pool_device;
  bool pool_pinned = false;
  std::uint64_t pool_bytes = 0;
  std::uint64_t pool_bytes_used = 0;
  std::uint64_t pool_largest_gap = 0;
  /// Calls that wait for pool space.
  std::uint64_t pool_waiters = 0;
  /// The 16 largest.
  std::vector<HolderStats> pool_holders;
  /// The 16 largest.
  std::vector<GroupStats> groups;
  /// Resident content that nothing refers to. It is not part of `pool_bytes_used`.
  std::uint64_t cache_items = 0;
  std::uint64_t cache_bytes = 0;
  std::uint64_t evictions = 0;
  /// Lookups, and pushes to it with a content id, by whether the content was there or on its way.
  std::uint64_t cache_hits = 0;
  std::uint64_t cache_misses = 0;
  /// Of a store: peers' reads that have "found" resident content, and those that failed as it was "absent".
  Tally store_reads;
  /// Caller memory that registrations and operations hold. Overlaps count once, but memory that is also
  /// exposed by address counts twice.
  std::uint64_t registered_bytes = 0;
  std::uint64_t offers = 0;
  /// Reads of this node's offers that have started and not ended.
  std::uint64_t leases = 0;
  /// Reads by peers that wait for a key.
  std::uint64_t waiting_readers = 0;
  /// Copies into this node that have not ended, for pushes and writes too; and its own pushes and writes.
  std::uint64_t gets = 0;
  std::uint64_t pushes = 0;
  /// Pushes to this node that have been announced and not taken, and the takes that wait for one.
  std::uint64_t deliveries = 0;
  std::uint64_t takes = 0;
  /// The streams that this node writes or reads.
  std::uint64_t streams = 0;
  /// The pushes that this node has read from their sender, as the rank that was to pass them on was slow or
  /// could not be used.
  std::uint64_t hops_bypassed = 0;
  /// The payload of the pushes that it has read from other ranks.
  std::uint64_t bytes_relayed = 0;
  /// Incoming pushes that failed, or that their sender gave up.
  std::uint64_t pushes_failed = 0;
  std::uint64_t sessions = 0;
  /// Sessions that this node has ended, as the peer fell silent or broke the protocol.
  std::uint64_t peers_dropped = 0;
  /// Connections that ended without passing the handshake.
  std::uint64_t connections_rejected = 0;
  /// Data connections on which this node reads, that were opened in the place of lost ones.
  std::uint64_t connections_replaced = 0;
  /// The memory of its rings, TCP stages and other buffers that payloads pass through.
  std::uint64_t staging_bytes = 0;
  /// Payload of completed reads, by transport.
  Tally bytes_received;
  /// The same of peers' reads, by the transport of their sessions.
  Tally bytes_sent;
  /// The bytes received by how they moved: "inline", "mapped", "attach", "cuda_ipc", "cuda_staged", "ring",
  /// "stream", "rdma" or "rdma_staged".
  Tally bytes_by_route;
  /// The part of them that took a slow path, by its kind. All kinds are always there.
  std::map<std::string, FallbackStats> fallbacks;
  /// The part of them whose checksum was compared.
  std::uint64_t bytes_verified = 0;
  /// All that this node has read over RDMA, by its own NIC.
  Tally bytes_by_nic;
  /// Chains of READs that were in flight when their transfer was stopped, and the queue pairs that were
  /// destroyed because such chains did not finish in time.
  std::uint64_t rdma_reads_abandoned = 0;
  std::uint64_t rdma_pairs_fenced = 0;
  /// These two start with "available", "unavailable" or, if `transport` rules it out, "off". They say why,
  /// and why memory has to be staged.
  std::string rdma;
  std::string cuda;
  /// What keeps RDMA or a GPU from its full use, or empty. Each is also part of the text above.
  std::string rdma_problem;
  std::string cuda_problem;
  std::vector<NicStats> nics;
  /// Failed operations, by the name of their code.
  Tally errors;
  /// By "get", "put", "push", "take", "read" and "write". A put lasts until all have read.
  std::map<std::string, Durations, std::less<>> durations;
  std::vector<PeerStats> peers;
};

}  // namespace towline
