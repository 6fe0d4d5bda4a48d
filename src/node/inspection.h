// Reading a node's statistics from outside. It takes the token and a connection of its own, but no session,
// so it works whatever the node's transport, and does not show among its peers.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "base/threads.h"
#include "net/connector.h"
#include "net/stream.h"
#include "towline/options.h"
#include "towline/stats.h"
#include "wire/messages.h"

namespace towline {

struct Inspection {
  /// As `to_json` gives it; empty if there is a `problem`.
  std::string report;
  Outcome problem;
  /// For a neighbour: the process that listens there, or 0 if that is in another PID namespace.
  pid_t pid = 0;
};

/// Uses the settings of a handshake, and does not try again. `peer_timeout` also bounds the lookup of a name.
/// Over TCP a report fills several packets. If it arrives only with `small_packets`, large ones are dropped.
Inspection inspect_node(net::Connector::Target target, const Options& options, bool small_packets,
                        const Interrupt& interrupt);

/// Whoever knows a key can read its item. So a node that is isolated, or open to anyone, names none.
Stats fit_for_peers(Stats stats, const Options& options);

/// The inspected node's side. Each answer has a thread, as the statistics may have to load a driver.
class Reporter {
 public:
  /// `stats` runs on those threads, and may throw.
  Reporter(Threads& threads, Duration patience, std::function<Stats()> stats)
      : threads_(threads), patience_(patience), stats_(std::move(stats)) {}
  ~Reporter() { *is_closed_ = true; }

  /// Sends `welcome` and then the report, or turns the caller away if too many are under way. Takes the
  /// stream, unless it throws.
  void answer(net::Stream& stream, wire::Welcome welcome);

 private:
  Threads& threads_;
  Duration patience_;
  std::function<Stats()> stats_;
  /// Each thread has a copy.
  std::shared_ptr<std::atomic<bool>> is_closed_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace towline
