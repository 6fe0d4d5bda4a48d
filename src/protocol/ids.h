#pragma once

#include <compare>
#include <cstdint>

#include "base/slab.h"
#include "wire/parts.h"

namespace towline::protocol {

/// The numbers of the slabs, so that an id tells what it names.
enum Table : std::uint8_t { kOps = 1, kItems, kLeases, kPeers, kDeliveries, kSenders, kRelays };

/// An operation's id also serves as its request id.
using OpId = Id;
/// Given by the network, and unique for the life of a node.
using SessionId = std::uint64_t;

/// A request of a peer.
struct RemoteRequestId {
  SessionId session = 0;
  wire::RequestId request = 0;

  auto operator<=>(const RemoteRequestId&) const = default;
};

}  // namespace towline::protocol
