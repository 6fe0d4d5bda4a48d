// What the runtime counts, and its report of that.
#include <algorithm>

#include "node/runtime.h"
#include "node/turn.h"
#include "towline/node.h"

namespace towline {
namespace {

// Empty for an operation that moves no payload between nodes.
std::string_view timed_as(std::string_view verb) {
  if (verb == "read from" || verb == "write to") return verb.substr(0, verb.find(' '));
  return verb == "get" || verb == "put" || verb == "push" || verb == "take" ? verb : "";
}

}  // namespace

Stats Runtime::stats() {
  Stats stats;
  HeldMemory held;
  {
    const Turn turn(*this);
    stats = counters_;
    stats.uptime = Seconds(now_ - started_).count();
    engine_.report(stats);
    if (network_) network_->report(stats);
    held = engine_.regions().held();
    for (const auto& [op, entry] : entries_) {
      if (entry.memory.layout && !entry.is_raw) held.layouts.push_back(*entry.memory.layout);
    }
  }
  stats.registered_bytes = std::move(held).bytes();
  stats.version = version();
  stats.address = address_;
  registrar_->report(stats);
  return stats;
}

void Runtime::count_success(const Entry& entry) {
  if (const std::string_view timed = timed_as(entry.verb); !timed.empty()) {
    auto found = counters_.durations.find(timed);
    if (found == counters_.durations.end()) found = counters_.durations.emplace(timed, Durations{}).first;
    const double seconds = Seconds(now_ - entry.began).count();
    ++found->second.counts.at(std::ranges::lower_bound(Durations::kBounds, seconds) -
                              Durations::kBounds.begin());
    found->second.seconds += seconds;
  }
  if (entry.bytes_inline > 0) count_sent(entry.session, entry.transport, entry.bytes_inline);
  if (!entry.route) return;
  const Route route = entry.transfer ? entry.transfer->route() : *entry.route;
  const std::string_view transport = name(route == Route::kStream ? Transport::kTcp : entry.transport);
  counters_.bytes_received[std::string(route == Route::kCudaIpc ? "cuda_ipc" : transport)] += entry.bytes;
  counters_.bytes_by_route[std::string(kRouteNames.at(static_cast<std::size_t>(route)))] += entry.bytes;
  if (entry.checksum != 0) counters_.bytes_verified += entry.bytes;
  engine_.count(entry.session, entry.bytes, 0);
}

void Runtime::count_sent(protocol::SessionId session, Transport transport, std::uint64_t bytes) {
  counters_.bytes_sent[std::string(name(transport))] += bytes;
  engine_.count(session, 0, bytes);
}

// Counts the error, and says which call it ends.
Error Runtime::blame(const Entry& entry, const Error& error) {
  ++counters_.errors[std::string(name(error.code()))];
  return make_error(error.code(), entry.verb, entry.key.empty() ? "" : ' ' + quote(entry.key),
                    entry.address.empty() ? "" : ' ' + entry.address, ": ", error);
}

}  // namespace towline
