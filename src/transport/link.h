#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "towline/stats.h"
#include "transport/anchors.h"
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
  /// After a copy on the route of that name has failed: true if lanes now take that route's place.
  bool fall_back(std::string_view route, const Error& why);

  void retire(std::uint64_t window);

  /// Starts on a grant that is not inline. Throws kRefused if the grant is out of bounds.
  Way start(const wire::Grant& grant, std::shared_ptr<Transfer> transfer, const Anchors& anchors,
            bool isolate);

 private:
  PeerStats peer_;
  std::optional<Neighbour> neighbour_;
  std::shared_ptr<LaneReader> lanes_;
  std::shared_ptr<Permit> permit_ = std::make_shared<Permit>();
};

}  // namespace towline
