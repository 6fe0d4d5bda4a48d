#include "node/inspection.h"

#include "net/connector.h"
#include "node/report.h"

namespace towline {
namespace {

constexpr long kMostReports = 16;

void await_peer(const net::Connection& connection, Time deadline, const Interrupt& interrupt) {
  if (Clock::now() >= deadline) fail(Code::kTimeout, Reason::kNoAnswer, "the peer does not answer");
  await_ready(connection.stream().fd(), connection.needs_a_writable_socket(), deadline, interrupt);
}

}  // namespace

std::string inspect_node(const std::string& address, const Options& options, const Interrupt& interrupt) {
  net::Connection connection(
      net::connect_blocking(options, Address::of_peer(address), {.inspects = true}, interrupt).stream,
      wire::kMaxFrame);
  for (const Time deadline = Clock::now() + to_duration(options.peer_timeout, "peer_timeout");;) {
    if (const auto frame = connection.receive_frame()) return net::expect<wire::Report>(*frame).json;
    await_peer(connection, deadline, interrupt);
  }
}

Stats fit_for_peers(Stats stats, const Options& options) {
  if (options.isolate || stats.open_to_anyone) {
    for (HolderStats& holder : stats.pool_holders) holder.key = holder.group = "";
    for (GroupStats& group : stats.groups) group.group.clear();
  }
  return stats;
}

void Reporter::answer(net::Stream& stream, wire::Welcome welcome) {
  if (is_closed_.use_count() > kMostReports) {
    return net::turn_away(stream, make_error(Code::kUnavailable, Reason::kLimit, kMostReports,
                                             " requests for statistics are under way", hint("try again")));
  }
  const auto connection = std::make_shared<net::Connection>(std::move(stream), wire::kMaxSmallFrame);
  const auto report = [connection, stats = stats_, deadline = Clock::now() + patience_,
                       is_closed = is_closed_] {
    attempt([&] {
      connection->flush();
      std::string json;
      const Outcome problem = attempt([&] { json = to_json(stats()); });
      connection->queue(problem ? wire::Message(wire::Goodbye::of(*problem)) : wire::Report{std::move(json)});
      for (connection->flush(); connection->needs_a_writable_socket(); connection->flush())
        await_peer(*connection, deadline, [&] { return is_closed->load(); });
    });
  };
  if (const Outcome problem = attempt([&] {
        connection->queue(std::move(welcome));
        threads_.spawn("towline-report", report);
      })) {
    stream = std::move(connection->stream());
    throw Error(*problem);
  }
}

}  // namespace towline
