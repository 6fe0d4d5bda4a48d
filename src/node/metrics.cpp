#include "node/metrics.h"

#include <numeric>

#include "transport/transfer.h"

namespace towline {

std::uint64_t Metrics::count_success(const protocol::Operation& op, Time now) {
  if (op.verb <= protocol::Verb::kWrite) count_duration(op.verb, now - op.began);
  if (op.pull.transport == Transport::kAuto || op.verb == protocol::Verb::kCompare ||
      op.verb == protocol::Verb::kSample)
    return 0;
  const std::uint64_t bytes = op.pull.destination.size();
  if (op.transfer) {
    for (std::uint8_t route = 0; const std::uint64_t own : op.transfer->bytes_by_route()) {
      if (own > 0) count_received(Route{route}, op.pull.transport, own);
      ++route;
    }
  } else {
    count_received(Route::kInline, op.pull.transport, bytes);
  }
  if (op.verb == protocol::Verb::kHop) bytes_relayed_ += bytes;
  if (op.pull.is_verified) bytes_verified_ += bytes;
  return bytes;
}

void Metrics::count_direct_read(std::uint64_t bytes, Duration took) {
  count_duration(protocol::Verb::kRead, took);
  count_received(Route::kAttach, Transport::kShm, bytes);
}

void Metrics::count_duration(protocol::Verb verb, Duration took) {
  Durations& durations = durations_.at(static_cast<std::size_t>(verb));
  const double seconds = Seconds(took).count();
  ++durations.counts.at(std::ranges::lower_bound(Durations::kBounds, seconds) - Durations::kBounds.begin());
  durations.seconds += seconds;
}

void Metrics::count_received(Route route, Transport transport, std::uint64_t bytes) {
  std::optional<std::uint64_t>& by_route = bytes_by_route_.at(static_cast<std::size_t>(route));
  by_route = by_route.value_or(0) + bytes;
  if (route == Route::kStream) transport = Transport::kTcp;
  if (route == Route::kRdma || route == Route::kRdmaStaged) transport = Transport::kRdma;
  if (route != Route::kCudaIpc && route != Route::kCudaStaged)
    bytes_received_.at(static_cast<std::size_t>(transport)) += bytes;
}

void Metrics::report(Stats& stats) const {
  constexpr auto kTimed = std::to_array<const char*>({"get", "put", "push", "take", "read", "write"});
  for (std::size_t verb = 0; verb < kTimed.size(); ++verb) {
    const auto& counts = durations_.at(verb).counts;
    if (std::reduce(counts.begin(), counts.end()) > 0) stats.durations[kTimed.at(verb)] = durations_.at(verb);
  }
  for (const Transport transport : {Transport::kShm, Transport::kTcp, Transport::kRdma}) {
    stats.bytes_received[std::string(name(transport))] =
        bytes_received_.at(static_cast<std::size_t>(transport));
  }
  stats.bytes_received["cuda_ipc"] =
      bytes_by_route_.at(static_cast<std::size_t>(Route::kCudaIpc)).value_or(0) +
      bytes_by_route_.at(static_cast<std::size_t>(Route::kCudaStaged)).value_or(0);
  for (std::size_t route = 0; route < kRouteNames.size(); ++route) {
    if (const auto bytes = bytes_by_route_.at(route))
      stats.bytes_by_route[std::string(kRouteNames.at(route))] = *bytes;
  }
  stats.bytes_verified = bytes_verified_;
  stats.bytes_relayed = bytes_relayed_;
  for (std::size_t code = 0; code < errors_.size(); ++code) {
    if (errors_.at(code) > 0) stats.errors[std::string(name(static_cast<Code>(code)))] = errors_.at(code);
  }
}

}  // namespace towline
