#pragma once

#include <map>
#include <memory>
#include <vector>

#include "memory/pool.h"
#include "memory/region_table.h"
#include "protocol/ids.h"
#include "transport/lease_board.h"
#include "transport/route_table.h"

namespace towline {

/// Opens this node's memory to readers that can reach it by themselves, and closes it again. With the option
/// `isolate`, its neighbours get only copies. Not thread-safe.
class Exporter {
 public:
  Exporter(std::shared_ptr<Pool> pool, const RegionTable& regions, std::uint64_t incarnation,
           const Options& options);

  /// What a reader on this host needs to map: the lease board and a host pool, or nothing.
  std::vector<int> files() const;
  std::uint64_t board_address() const { return shows_neighbours_ ? board_.memory().addresses().offset : 0; }
  LeaseBoard& board() { return board_; }

  /// Writes the best route into `grant`, and returns the exports that it names. Leaves the grant alone if the
  /// reader has to fetch the payload. `shareable` is the driver-mapped memory that needs no region.
  ExportSet open(protocol::RemoteRequestId lease, const Layout& source, Transport transport,
                 wire::Abilities reader, wire::Grant& grant, const ExportMap& shareable = {});
  /// After this the reader cannot succeed with bytes that it has yet to read.
  void close(protocol::RemoteRequestId lease);
  /// The reader has stopped. Returns the exports that it may have mapped though they are already retired.
  ExportSet released(protocol::RemoteRequestId lease);
  bool holds_exports() const { return !exports_.empty(); }
  void end_session(protocol::SessionId session);

 private:
  /// Nothing if the rule does not suit.
  std::optional<Coverage> try_rule(const RouteRule& rule, const Layout& source, wire::Abilities reader,
                                   const ExportMap& shareable) const;
  bool chooses_staging(const Layout& source, Transport transport) const;
  Coverage cover_for_mapping(const Layout& source, const ExportMap& shareable) const;

  std::shared_ptr<Pool> pool_;
  const RegionTable& regions_;
  LeaseBoard board_;
  const bool is_isolated_;
  const bool shows_neighbours_;
  const std::uint64_t attach_limit_;
  std::map<protocol::RemoteRequestId, LeaseWord> words_;
  /// These outlast their leases: a READ with a key that is gone would break the pair for other transfers too.
  std::map<protocol::RemoteRequestId, ExportSet> exports_;
};

}  // namespace towline
