#include "protocol/fanout.h"

#include <algorithm>

namespace towline::protocol {

Fanout::Fanout(OpId op, const std::vector<std::string>& addresses, Peers& peers) : op_(op), peers_(peers) {
  for (const std::string& address : addresses) target(address).is_seed = true;
}

std::vector<Fanout::Rank> Fanout::advance() {
  for (const std::string& address : missing()) {
    const Peers::Contact& contact = peers_.at(address).contact;
    if (!contact.has_named_its_ranks() || !std::exchange(target(address).is_seed, false)) continue;
    if (contact.ranks.empty()) target(address).is_rank = true;
    for (const std::string& rank : contact.ranks) target(rank).is_rank = true;
    if (!target(address).is_rank) drop(address);
  }
  std::vector<Rank> reached;
  for (Target& next : targets_) {
    const Peers::Contact& contact = peers_.at(next.rank.address).contact;
    if (next.is_seed || next.rank.session != 0 || contact.session == 0) continue;
    const bool known = std::ranges::any_of(targets_, [&](const Target& other) {
      return other.rank.session != 0 && other.rank.incarnation == contact.incarnation;
    });
    next.rank.session = contact.session;
    next.rank.incarnation = known ? 0 : contact.incarnation;
    if (!known) reached.push_back(next.rank);
  }
  return reached;
}

std::vector<std::string> Fanout::missing() const {
  std::vector<std::string> addresses;
  for (const Target& next : targets_) {
    if (next.rank.session == 0) addresses.push_back(next.rank.address);
  }
  return addresses;
}

void Fanout::drop(const std::string& address) {
  if (std::erase_if(targets_, [&](const Target& next) { return next.rank.address == address; }) > 0) {
    peers_.stop_using(address, op_);
  }
}

void Fanout::release() {
  for (const Target& next : std::exchange(targets_, {})) peers_.stop_using(next.rank.address, op_);
}

Fanout::Target& Fanout::target(const std::string& address) {
  const auto found =
      std::ranges::find_if(targets_, [&](const Target& next) { return next.rank.address == address; });
  if (found != targets_.end()) return *found;
  peers_.use(address, op_);
  return targets_.emplace_back(Target{{address}});
}

}  // namespace towline::protocol
