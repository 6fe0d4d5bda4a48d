#pragma once

#include <string>
#include <unordered_map>

#include "base/expiring_map.h"
#include "protocol/operation.h"

namespace towline {
struct LeasedMemory;
}

namespace towline::protocol {

/// A peer's read of one item, from its request until no thread reads for it.
struct Lease {
  enum class Stage : std::uint8_t {
    kWaiting,    ///< For its key.
    kHeld,       ///< It has an item, which cannot be read yet.
    kInline,     ///< The payload has been sent in the grant.
    kOpen,       ///< The executor has been asked to open the memory.
    kRevoked,    ///< And to close it again.
    kFollowing,  ///< It is a place among the readers of a stream.
  };

  struct Place {
    std::string name{};
    /// The chunks that it has been told of, and that its caller has had.
    std::uint64_t sent = 0;
    std::uint64_t read = 0;
    bool wants_more = true;
    bool is_welcomed = false;
    bool has_the_end = false;
  };

  Id id = 0;
  RemoteRequestId name;
  Stage stage = Stage::kWaiting;
  Timer timer;
  /// Set while it waits.
  std::string key;
  wire::Abilities abilities;
  wire::Want want = wire::Want::kItem;
  Choice choice;
  Place place;
  /// They are queued once the reader has the last byte.
  std::vector<Note> notes;

  /// Null for resident content and for exposed memory, which need no offer.
  Operation* offer = nullptr;
  Item* item = nullptr;
  /// The part that is read.
  std::shared_ptr<const Manifest> manifest;
  Layout layout;
  std::uint64_t checksum = 0;
  bool needs_sum = false;
  /// If it is a part of an item that grows: for each of its tensors, where that ends in the item and here.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ends;

  // The executor's.
  std::shared_ptr<LeasedMemory> memory;
  std::shared_ptr<Transfer> summing;

  /// Among those that wait for its key, or those of its offer.
  List<Lease>::Link link{this};

  /// The bytes of its layout that cannot be read yet.
  std::uint64_t unwritten() const;
};

/// The leases that a node gives, and the keys that readers ask for.
struct LeaseTable {
  struct Key {
    /// The put or the stream that is open under it, or null.
    Operation* offer = nullptr;
    /// For a place among its readers, and for its manifest alone.
    List<Lease> waiting;
    List<Lease> describing;
    /// The puts that are being copied into the pool, oldest first.
    List<Operation> staging;
  };

  /// What the readers of a stream are told who come after it was aborted.
  struct Abort {
    Error why;
    std::uint64_t readers;
    Time until;
  };

  /// What became of a key that is no longer offered.
  struct Ending {
    Reason reason;
    Time at;
    /// If it had just one.
    std::string reader{};
  };

  Slab<Lease> all{kLeases};
  /// A key is here while it has any of that.
  std::unordered_map<std::string, Key> keys;
  ExpiringMap<Abort> aborts{std::chrono::hours(1)};
  ExpiringMap<Ending> endings{std::chrono::hours(1)};
  std::size_t waiting = 0;
  std::size_t active = 0;
  /// Those that are revoked and have no offer to wait for them.
  std::size_t closing = 0;
};

}  // namespace towline::protocol
