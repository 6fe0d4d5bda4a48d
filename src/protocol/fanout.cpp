#include "protocol/fanout.h"

namespace towline::protocol {

void Fanout::start(State& state, OpId op, const std::vector<std::string>& addresses) {
  op_ = op;
  for (const std::string& address : addresses) target(state, address).is_seed = true;
}

std::vector<Fanout::Rank> Fanout::advance(State& state) {
  for (Target& seed : targets_) {
    const Peer& peer = *seed.use.peer;
    if (!peer.has_named_its_ranks() || !std::exchange(seed.is_seed, false)) continue;
    if (peer.ranks.empty()) seed.is_rank = true;
    for (const std::string& rank : peer.ranks) target(state, rank).is_rank = true;
  }
  targets_.remove_if([](const Target& one) { return !one.is_seed && !one.is_rank; });
  std::vector<Rank> reached;
  for (Target& next : targets_) {
    const Session* session = next.use.peer->session;
    if (next.is_seed || session == nullptr || std::exchange(next.is_reached, true)) continue;
    if (incarnations_.insert(session->incarnation).second)
      reached.push_back({session->address, session->id, session->incarnation, session->host});
  }
  return reached;
}

std::vector<const Peer*> Fanout::missing() const {
  std::vector<const Peer*> peers;
  for (const Target& next : targets_) {
    if (!next.is_reached) peers.push_back(next.use.peer);
  }
  return peers;
}

void Fanout::drop(const std::string& address) {
  targets_.remove_if([&](const Target& next) { return next.use.peer->address == address; });
}

Fanout::Target& Fanout::target(State& state, const std::string& address) {
  const Peer* known = state.peers.find(address);
  for (Target& next : targets_) {
    if (next.use.peer == known) return next;
  }
  Target& added = targets_.emplace_back();
  state.peers.use(added.use, address, op_, state.now);
  return added;
}

}  // namespace towline::protocol
