// The network's part of the statistics.
#include "node/network.h"

namespace towline {

void Network::report(Stats& stats) const {
  stats.incarnation = incarnation_;
  stats.ranks = ranks_;
  stats.open_to_anyone = options_.allow_anonymous && options_.token.empty();
  stats.connections_rejected = acceptor_.rejected();

  // Two nodes that call each other have two sessions. The one that knows most about the path describes it.
  const auto insight = [](const Session& session) {
    return (session.endpoint ? 2 : 0) + (session.borrower ? 1 : 0);
  };
  std::map<std::string_view, std::pair<PeerStats, int>> by_name;
  for (const auto& [id, session] : sessions_) {
    auto& [peer, best] = by_name.try_emplace(session.name, PeerStats{session.name}, 0).first->second;
    engine_.report(id, peer);
    if (insight(session) < best) continue;
    best = insight(session);
    peer.incarnation = session.incarnation;
    peer.transport = name(session.link->transport());
    peer.reason = session.link->findings();
    peer.encrypted = session.connection.stream().is_encrypted();
    if (!session.lane_trouble.empty())
      peer.reason += ". It has fewer streams than were wanted: " + session.lane_trouble;
  }
  for (auto& [name, found] : by_name) stats.peers.push_back(std::move(found.first));
}

}  // namespace towline
