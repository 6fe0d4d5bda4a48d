#include "node/spans.h"

#include "transport/transfer.h"

namespace towline {
namespace {

using protocol::Verb;

constexpr std::size_t kMostNamedPeers = 16;
constexpr auto kOperationNames =
    std::to_array<std::string_view>({"get", "put", "push", "take", "read", "write", "describe", "open_stream",
                                     "write_chunk", "read_stream", "read_chunk"});

Route slowest_route(const protocol::Operation& op) {
  if (!op.transfer) return Route::kInline;
  const Transfer::BytesByRoute moved = op.transfer->bytes_by_route();
  const auto last = std::find_if(moved.rbegin(), moved.rend(), [](std::uint64_t bytes) { return bytes > 0; });
  return static_cast<Route>(std::max<std::ptrdiff_t>(moved.rend() - last - 1, 0));
}

std::vector<std::string> peers_of(protocol::State& state, const protocol::Operation& op,
                                  protocol::SessionId session) {
  std::vector<std::string> peers;
  peers.reserve(op.ranks.size());
  for (const RankResult& rank : op.ranks) peers.push_back(rank.address);
  for (const auto& [reader, place] : op.offer.read_by) {
    if (place < kMostNamedPeers) peers.push_back(reader);
  }
  const protocol::Session* known = state.peers.session(session);
  const std::string& address = op.address.empty() && known != nullptr ? known->address : op.address;
  if (!address.empty()) peers.push_back(address);
  peers.resize(std::min(peers.size(), kMostNamedPeers));
  return peers;
}

}  // namespace

void note_origin(protocol::State& state, const protocol::Operation& op) {
  if (op.verb != Verb::kFill && op.verb != Verb::kHop) return;
  const protocol::Operation* filled = op.verb == Verb::kHop ? state.ops.find(op.parent) : &op;
  if (filled != nullptr && filled->item != nullptr && !op.outcome && op.pull.transport != Transport::kAuto)
    filled->item->origin = {op.session, name(slowest_route(op))};
}

Span span_of(protocol::State& state, const protocol::Operation& op) {
  const protocol::Item* delivered = op.source != nullptr ? op.source : op.item;
  protocol::Item::Origin origin{op.session, op.trace->route};
  if (op.pull.transport != Transport::kAuto && op.verb != Verb::kDescribe) {
    origin.route = name(slowest_route(op));
  } else if (op.verb == Verb::kTake && delivered != nullptr && !op.outcome) {
    origin = delivered->origin;
  }
  const Span::Time now = std::chrono::system_clock::now();
  const auto dated = [&, steady_now = Clock::now()](Time time) { return now - (steady_now - time); };
  Span span{.operation = kOperationNames.at(static_cast<std::size_t>(op.verb)),
            .key = op.tag.key,
            .group = op.verb == Verb::kTake ? op.pull.group : op.tag.group,
            .peers = peers_of(state, op, origin.session),
            .route = origin.route,
            .bytes = op.pull.manifest     ? op.pull.manifest->payload_bytes()
                     : op.item != nullptr ? op.item->layout.size()
                                          : 0,
            .began = dated(op.began),
            .ended = now};
  for (const auto& [activity, start] : op.trace->starts) {
    if (!span.phases.empty() && start >= state.now) break;
    if (!span.phases.empty()) span.phases.back().ended = dated(start);
    span.phases.push_back({activity, dated(start), now});
  }
  return span;
}

Span span_of_direct_read(const std::string& peer, std::uint64_t bytes, Duration took) {
  const Span::Time now = std::chrono::system_clock::now();
  return {.operation = kOperationNames.at(static_cast<std::size_t>(Verb::kRead)),
          .peers = {peer},
          .route = name(Route::kAttach),
          .bytes = bytes,
          .began = now - took,
          .ended = now,
          .phases = {{Span::Activity::kCopy, now - took, now}}};
}

}  // namespace towline
