// The one interface of a transport. A transport moves bytes and stops on demand; deadlines, leases and
// retries are the protocol's. Each has a folder here, with a `Link` in its link.cpp, of which tcp/ has the
// smallest.
//
// A payload that is too large for its grant moves like this:
//   1. The source's link may `open` the memory, so that the reader can reach it by itself.
//   2. The reader's link picks a `way`: a job for the node's copying threads, or else the session's lanes.
//   3. Lanes are lasting connections with a thread at each end, which run a `lane_reader` and a
//   `lane_source`.
//
// Two rules keep the promise:
//   - Touch a source or a destination only with a pass of its `Gate`, and never wait for the peer with one.
//   - If the source's own pages are read, confirm the lease after the last byte.
//
// A new transport has these places outside its folder:
//   - Its name: `Transport` in towline/options.h, and `kTransports` in base/settings.cpp.
//   - The dialer probes and chooses it in `Dialer::open_session`. The acceptor starts with shm or TCP, and
//     changes its link on the dialer's `choice` message, as `Network::on_use_rdma` does.
//   - If readers reach the source by themselves, a `wire::Route`, which takes a new wire version.
//   - A line in `PATHS`, in tests/python/conftest.py, which runs the conformance suite on it.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "memory/region_table.h"
#include "transport/copiers.h"
#include "transport/errands.h"
#include "transport/lane.h"

namespace towline {

/// What links know of their own node.
struct Home {
  const RegionTable* regions = nullptr;
  Range pool{};
  /// Whether readers on this host are given the lease board.
  bool lends_pages = false;
  /// Whether more cores are at hand than a session has lanes.
  bool has_spare_cores = true;
  /// These two are the options. With `isolate`, a link neither lends pages nor uses those that are lent.
  bool isolate = false;
  std::uint64_t attach_limit = 0;
};

/// What a source shows its reader at the start of a session.
struct Introduction {
  /// The lease board, then a host pool. Empty unless the source is on this host and lends pages.
  std::vector<Fd> files;
  pid_t pid = 0;
  std::uint64_t board_address = 0;
  std::uint64_t incarnation = 0;
};

/// How a reader reaches a source by itself. As it is made, it leaves the payload to lanes.
struct Opening {
  wire::Route route = wire::Route::kLane;
  std::vector<Segment> segments{};
  /// Held until the reader has stopped.
  ExportSet exports{};
};

/// How a reader copies one payload.
struct Way {
  Route route{};
  /// Without a job, lanes fetch the payload. Each of their errands then has the `plan`.
  std::shared_ptr<const CopyJob> job{};
  std::shared_ptr<const Errand::Plan> plan{};
};

/// How the payloads of one session travel, in both directions.
///
/// Its calls and its destructor run under the node's lock, so they never block. What they return runs on
/// other threads, may outlive the link, and so must own all that it uses. Whatever a peer has sent is
/// checked, and throws kRefused.
class Link {
 public:
  virtual ~Link() = default;

  virtual Transport transport() const = 0;
  /// For an operator: how bytes move, and why not in a faster way.
  virtual std::string findings() const = 0;

  // This node as the source.
  virtual Opening open(const Layout& /*source*/, wire::Abilities /*of the reader*/) const { return {}; }
  virtual LaneSource lane_source() const = 0;

  // This node as the reader. `meet` comes first, and never if this node does not read.
  virtual void meet(const Introduction& /*source*/) {}
  /// Told to the source with each request.
  virtual wire::Abilities abilities() const { return {}; }
  virtual Way way(const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer) = 0;
  virtual LaneReader lane_reader() const = 0;
  /// A copy on that route has failed. True if lanes should now take the route's place.
  virtual bool fall_back(Route /*route*/, const Error& /*why*/) { return false; }
  /// The source, which is on this host, has ended the export of that window of a grant.
  virtual void retire(std::uint64_t /*window*/) {}
};

[[noreturn]] inline void refuse_route() {
  fail(Code::kRefused, "the peer granted a route that this connection does not have");
}

}  // namespace towline
