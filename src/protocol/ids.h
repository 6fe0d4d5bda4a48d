#pragma once

#include <compare>
#include <cstdint>

#include "wire/parts.h"

namespace towline::protocol {

/// Both are unique for the life of a node. An operation's id also serves as its request id.
using OpId = std::uint64_t;
using SessionId = std::uint64_t;

/// A request of a peer.
struct RemoteRequestId {
  SessionId session = 0;
  wire::RequestId request = 0;

  auto operator<=>(const RemoteRequestId&) const = default;
};

}  // namespace towline::protocol
