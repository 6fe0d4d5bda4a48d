#include "node/inspection.h"

#include <future>

#include "node/greeting.h"
#include "node/operation.h"
#include "node/report.h"
#include "transport/frame_io.h"

namespace towline {
namespace {

constexpr long kMostReports = 16;

std::string_view obstacle_at(Hurdle hurdle, Code code) {
  if (hurdle == Hurdle::kConnection) return code == Code::kTimeout ? "unreachable" : "other";
  if (code == Code::kTimeout) return "silent";
  if (hurdle == Hurdle::kProtocol) return "foreign";
  if (code != Code::kRefused) return "other";
  return hurdle == Hurdle::kVersion ? "version" : "token";
}

Inspection ask_for_report(const Address& address, const Options& options, const Signal& stop) {
  std::vector<SocketAddress> endpoints;
  if (const Outcome problem = attempt([&] { endpoints = SocketAddress::resolve(address); }))
    return {{}, problem, "name"};
  Greeter greeter(options, {.inspects = true}, stop);
  Inspection found{.obstacle = "other"};
  found.error = attempt([&] {
    Socket socket;
    try {
      socket = greeter.greet_any(endpoints).socket;
    } catch (const Socket::NobodyListens&) {
      found.obstacle = "refused";
      throw;
    } catch (const Socket::Unreachable&) {
      found.obstacle = "unreachable";
      throw;
    } catch (const Error& error) {
      found.obstacle = obstacle_at(greeter.hurdle(), error.code());
      throw;
    }
    const Deadline patience{stop, Clock::now() + to_duration(options.peer_timeout, "peer_timeout")};
    found = {expect<wire::Report>(receive_frame(socket, patience, nullptr, wire::kMaxFrame)).json};
  });
  return found;
}

}  // namespace

// On a thread, as nothing interrupts the lookup of a name.
Inspection inspect_node(const std::string& address, const Options& options, const Interrupt& interrupt) {
  const auto stop = std::make_shared<Signal>();
  const auto task = std::make_shared<std::packaged_task<Inspection()>>(
      [peer = Address::of_peer(address), options, stop] { return ask_for_report(peer, options, *stop); });
  std::future<Inspection> result = task->get_future();
  Threads().spawn("towline-dial", [task] { (*task)(); });
  while (result.wait_for(kInterruptPeriod) != std::future_status::ready) {
    if (!interrupt || !interrupt()) continue;
    stop->raise();
    fail(Code::kCancelled, "interrupted");
  }
  return result.get();
}

Stats fit_for_peers(Stats stats, const Options& options) {
  if (options.isolate || stats.open_to_anyone) {
    for (HolderStats& holder : stats.pool_holders) holder.key.clear();
  }
  return stats;
}

void Reporter::answer(std::shared_ptr<Socket> socket, std::string welcome,
                      std::shared_ptr<const Signal> stop) {
  if (busy_.use_count() > kMostReports) {
    return turn_away(*socket, make_error(Code::kUnavailable, kMostReports,
                                         " requests for statistics are under way; try again"));
  }
  threads_.spawn(
      "towline-report", [socket = std::move(socket), welcome = std::move(welcome), stop = std::move(stop),
                         stats = stats_, deadline = Clock::now() + patience_, busy = busy_] {
        std::string report;
        attempt([&] {
          socket->send_all(welcome, {*stop, deadline});
          if (const Outcome problem = attempt([&] { report = wire::encode(wire::Report{to_json(stats())}); }))
            return turn_away(*socket, *problem);
          socket->send_all(report, {*stop, deadline});
        });
      });
}

}  // namespace towline
