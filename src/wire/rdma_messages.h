// The messages that set up and use RDMA. All but the first travel on a data connection, where the source
// answers each of the reader's questions, in any order.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "wire/parts.h"

namespace towline::wire {

constexpr std::size_t kMaxNics = 16;

/// The dialer's first message, if its probe has worked: both ends then read over RDMA.
struct UseRdma {
  /// If so, neither end may turn to TCP.
  bool required = false;
  auto fields() { return std::tie(required); }
};

using Gid = std::array<std::uint8_t, 16>;

struct Port {
  std::string name{};
  bool is_ethernet = false;
  Gid gid{};
  auto fields() { return std::tie(name, is_ethernet, gid); }
};

struct QueueEnd {
  Gid gid{};
  std::uint16_t lid = 0;
  std::uint32_t number = 0;
  std::uint32_t first_packet = 0;
  std::uint32_t mtu = 0;
  /// The most READs that it can have outstanding, in its role.
  std::uint8_t reads = 0;
  /// For enhanced connection establishment, by which NICs of one maker agree on such things as adaptive
  /// routing. Zero if it has none.
  std::uint32_t vendor = 0;
  std::uint32_t vendor_options = 0;
  auto fields() { return std::tie(gid, lid, number, first_packet, mtu, reads, vendor, vendor_options); }
};

struct Survey {
  static auto fields() { return std::tie(); }
};

struct Ports {
  std::vector<Port> ports{};
  /// The source's lease board, whose first word is `incarnation`.
  RemoteRegion board{};
  std::uint64_t incarnation = 0;
  auto fields() { return std::tie(ports, board, incarnation); }
};

/// Asks for a queue pair between two NICs, in the place of any that they had on this connection.
struct Join {
  /// Zero asks only that the old pair be destroyed.
  std::uint64_t id = 0;
  std::uint8_t reader_nic = 0;
  std::uint8_t source_nic = 0;
  QueueEnd end{};
  auto fields() { return std::tie(id, reader_nic, source_nic, end); }
};

struct Joined {
  std::uint64_t id = 0;
  QueueEnd end{};
  /// The source has many pairs, so the reader is to keep few.
  bool is_crowded = false;
  /// If not empty, there is no pair.
  std::string problem{};
  auto fields() { return std::tie(id, end, is_crowded, problem); }
};

}  // namespace towline::wire
