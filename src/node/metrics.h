#pragma once

#include <array>

#include "protocol/operation.h"
#include "towline/stats.h"
#include "transport/route.h"

namespace towline {

/// What a node counts of the operations that have ended. Not thread-safe.
class Metrics {
 public:
  void count_error(Code code) { ++errors_.at(static_cast<std::size_t>(code)); }
  /// Returns the payload that has come from a peer.
  std::uint64_t count_success(const protocol::Operation& op, Time now);
  void count_direct_read(std::uint64_t bytes, Duration took);
  void report(Stats& stats) const;
  /// Has a zero for each operation, route and error, which `report` leaves out until they have occurred.
  static Stats zeroes();

 private:
  void count_duration(protocol::Verb verb, Duration took);
  void count_received(Route route, Transport transport, std::uint64_t bytes);

  /// By the verbs that move a payload between nodes, by `Transport`, and by `Route`.
  std::array<Durations, static_cast<std::size_t>(protocol::Verb::kWrite) + 1> durations_{};
  std::array<std::uint64_t, 4> bytes_received_{};
  std::array<std::optional<std::uint64_t>, kRouteNames.size()> bytes_by_route_{};
  std::uint64_t bytes_verified_ = 0;
  std::uint64_t bytes_relayed_ = 0;
  std::array<std::uint64_t, static_cast<std::size_t>(Code::kCorrupt) + 1> errors_{};
};

}  // namespace towline
