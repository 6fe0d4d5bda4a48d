#include "node/inspection.h"

#include "node/report.h"

namespace towline {
namespace {

constexpr long kMostReports = 16;
// More than three jumbo frames hold.
constexpr std::size_t kLeastReportBytes = 32 * kKiB;
// What every IPv4 host must take.
constexpr int kSmallSegmentBytes = 536;

void await_peer(const net::Connection& connection, Time deadline, const Interrupt& interrupt) {
  if (Clock::now() >= deadline) fail(Code::kTimeout, Reason::kNoAnswer, "the peer does not answer");
  await_ready(connection.stream().fd(), connection.needs_a_writable_socket(), deadline, interrupt);
}

std::string read_report(net::Stream stream, Duration patience, const Interrupt& interrupt) {
  net::Connection connection(std::move(stream), wire::kMaxFrame);
  for (const Time deadline = Clock::now() + patience;;) {
    if (const auto frame = connection.receive_frame()) return net::expect<wire::Report>(*frame).json;
    await_peer(connection, deadline, interrupt);
  }
}

}  // namespace

Inspection inspect_node(net::Connector::Target target, const Options& options, bool small_packets,
                        const Interrupt& interrupt) {
  const Duration patience = to_duration(options.peer_timeout, "peer_timeout");
  net::Connector connector(options, small_packets ? kSmallSegmentBytes : 0);
  Inspection found;
  std::optional<net::Connected> connected;
  const std::uint64_t dial = connector.connect(std::move(target), {.inspects = true},
                                               [&](const Outcome& problem, net::Connected&& result) {
                                                 found.problem = problem;
                                                 connected = std::move(result);
                                               });
  for (const Time resolved_by = Clock::now() + patience; !connected;) {
    const Time deadline =
        std::min(connector.next_deadline(), connector.is_resolving(dial) ? resolved_by : kNever);
    if (await_ready(connector.fd(), false, deadline, interrupt)) connector.on_ready(Clock::now());
    connector.tick(Clock::now());
    if (connector.is_resolving(dial) && Clock::now() >= resolved_by) {
      found.problem =
          make_error(Code::kTimeout, Reason::kNameNotFound, "the lookup of its name has had no answer for ",
                     format_duration(patience), hint_for_no_name_server());
      return found;
    }
  }
  found.pid = connected->pid;
  if (!found.problem)
    found.problem =
        attempt([&] { found.report = read_report(std::move(connected->stream), patience, interrupt); });
  return found;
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
      if (!connection->stream().is_local()) json.resize(std::max(json.size(), kLeastReportBytes), ' ');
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
