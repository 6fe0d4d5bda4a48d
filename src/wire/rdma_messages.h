// The messages that set up and use RDMA. All but the first travel on a lane, as questions of the reader and
// answers of the source.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "wire/parts.h"

namespace towline::wire {

constexpr std::size_t kMaxNics = 16;
constexpr std::size_t kMaxRdmaFrame = 8192;

/// A source copies staged chunks into the slots of a ring.
constexpr std::uint64_t kStageBytes = std::uint64_t{1} << 20U;
constexpr std::uint32_t kStageSlots = 4;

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
  auto fields() { return std::tie(gid, lid, number, first_packet, mtu, reads); }
};

/// Memory with a key for each NIC of the source.
struct Window {
  Range addresses{};
  std::vector<std::uint32_t> keys{};
  auto fields() { return std::tie(addresses, keys); }
};

/// Windows in the order of their addresses, and how far each NIC is from them.
struct Reach {
  static constexpr std::uint8_t kNoKey = 255;

  std::vector<Window> windows{};
  std::vector<std::uint8_t> distances{};
  auto fields() { return std::tie(windows, distances); }
};

struct Survey {
  static auto fields() { return std::tie(); }
};

struct Ports {
  std::vector<Port> ports{};
  /// The source's lease board, whose first word is `incarnation`.
  Window board{};
  std::uint64_t incarnation = 0;
  auto fields() { return std::tie(ports, board, incarnation); }
};

/// Asks for a queue pair between two NICs, in the place of any that they had on this lane.
struct Join {
  std::uint8_t reader_nic = 0;
  std::uint8_t source_nic = 0;
  QueueEnd end{};
  auto fields() { return std::tie(reader_nic, source_nic, end); }
};

struct Joined {
  QueueEnd end{};
  /// If not empty, there is none.
  std::string problem{};
  auto fields() { return std::tie(end, problem); }
};

/// Asks the source to copy a range of a leased payload into a slot. With no bytes, only about the lease.
struct Stage {
  RequestId request = 0;
  Range range{};
  std::uint32_t slot = 0;
  auto fields() { return std::tie(request, range, slot); }
};

struct Staged {
  Answer answer = Answer::kLeaseEnded;
  /// The slot.
  Reach reach{};
  /// If not empty, the source has no ring that a NIC can reach.
  std::string problem{};
  auto fields() { return std::tie(answer, reach, problem); }
};

}  // namespace towline::wire
