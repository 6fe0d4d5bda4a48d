#pragma once

#include <string>
#include <unordered_map>

#include "protocol/operation.h"

namespace towline {
struct LeasedMemory;
}

namespace towline::protocol {

/// A peer's read of one item, from its request until no thread reads for it.
struct Lease {
  enum class Stage : std::uint8_t {
    kWaiting,  ///< For its key.
    kHeld,     ///< It has an item, which cannot be read yet.
    kInline,   ///< The payload has been sent in the grant.
    kOpen,     ///< The executor has been asked to open the memory.
    kRevoked,  ///< And to close it again.
  };

  Id id = 0;
  RemoteRequestId name;
  Stage stage = Stage::kWaiting;
  Timer timer;
  /// Set while it waits.
  std::string key;
  wire::Abilities abilities;
  Selection select;
  std::vector<std::string> only;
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
    /// The put that is open under it, or null.
    Operation* offer = nullptr;
    List<Lease> waiting;
  };

  Slab<Lease> all{kLeases};
  /// A key is here while it has an offer or a reader that waits.
  std::unordered_map<std::string, Key> keys;
  std::size_t waiting = 0;
  std::size_t active = 0;
  /// Those that are revoked and have no offer to wait for them.
  std::size_t closing = 0;
};

}  // namespace towline::protocol
