#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "memory/manifest.h"
#include "memory/pool.h"
#include "protocol/ids.h"
#include "towline/stats.h"
#include "transport/lane_server.h"
#include "transport/lease_board.h"
#include "transport/link.h"

namespace towline {

/// Opens this node's memory to readers in the way that their links choose, and closes it again.
/// Not thread-safe.
class Lender {
 public:
  /// With the option `isolate`, readers get only copies.
  Lender(std::shared_ptr<Pool> pool, const RegionTable& regions, std::uint64_t incarnation,
         const Options& options);

  /// What a reader on this host needs to map: the lease board and a host pool, or nothing.
  std::vector<int> files() const;
  std::uint64_t board_address() const { return home_.lends_pages ? board_.memory().addresses().offset : 0; }

  const LeaseBoard& board() const { return board_; }
  const Home& home() const { return home_; }

  void open_session(protocol::SessionId session);
  /// Follows the recall of all that the session was lent.
  void close_session(protocol::SessionId session);
  LaneServer& lanes(protocol::SessionId session) { return *sessions_.at(session).lanes; }

  void lend(protocol::RemoteRequestId claim, const std::shared_ptr<LeasedMemory>& memory, const Link& link,
            wire::Abilities reader, wire::Grant& grant);
  void recall(protocol::RemoteRequestId claim);
  /// The reader has stopped. Returns the exports that it may have mapped though they are already retired.
  std::vector<std::uint64_t> released(protocol::RemoteRequestId claim);

 private:
  struct Session {
    std::shared_ptr<LaneServer> lanes;
    /// These outlast a recall: a READ with a key that is gone would break the pair for other transfers too.
    std::map<wire::RequestId, ExportSet> exports{};
  };

  std::vector<std::uint64_t> let_go(ExportSet exports) const;

  std::shared_ptr<Pool> pool_;
  LeaseBoard board_;
  Home home_;
  std::map<protocol::SessionId, Session> sessions_;
  std::map<protocol::RemoteRequestId, Lease> words_;
};

}  // namespace towline
