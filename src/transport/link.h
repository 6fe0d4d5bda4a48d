#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "towline/stats.h"
#include "transport/copiers.h"
#include "transport/lane_reader.h"
#include "transport/neighbour.h"
#include "wire/messages.h"

namespace towline {

/// All the ways in which this node can read from the peer of one session.
class Link {
 public:
  /// A peer is a `neighbour` if the session runs on a Unix socket.
  Link(PeerStats peer, std::optional<Neighbour> neighbour, std::shared_ptr<LaneReader> lanes)
      : peer_(std::move(peer)), neighbour_(std::move(neighbour)), lanes_(std::move(lanes)) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { lanes_->stop(); }

  const std::string& transport() const { return peer_.transport; }
  PeerStats stats() const;
  wire::Abilities abilities() const { return neighbour_ ? neighbour_->abilities() : wire::Abilities{}; }
  LaneReader& lanes() { return *lanes_; }
  /// For the peer's writes by address.
  const std::shared_ptr<Permit>& permit() const { return permit_; }
  /// The route that a grant of `route` will take, by its name in the statistics.
  std::string_view route_name(wire::Route route) const;
  /// After a copy on the route of that name has failed: true if lanes now take that route's place.
  bool fall_back(std::string_view route, const Error& why);

  /// Starts on a grant that is not inline. Returns the job, if the copy is for this node's threads to run.
  /// Throws kRefused if the grant is out of bounds.
  std::shared_ptr<const CopyJob> start(const wire::Grant& grant, std::shared_ptr<Transfer> transfer);

 private:
  wire::Route usable(wire::Route route) const;

  PeerStats peer_;
  std::optional<Neighbour> neighbour_;
  std::shared_ptr<LaneReader> lanes_;
  std::shared_ptr<Permit> permit_ = std::make_shared<Permit>();
};

}  // namespace towline
