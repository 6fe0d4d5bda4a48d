#include "protocol/peers.h"

namespace towline::protocol {
namespace {

constexpr Duration kFirstPause = std::chrono::milliseconds(5);
constexpr Duration kLongestPause = std::chrono::milliseconds(200);

}  // namespace

const Peers::Peer& Peers::use(const std::string& address, OpId op) {
  Peer& peer = peers_[address];
  peer.users.insert(op);
  if (peer.session == 0 && !peer.dialing) dial(address);
  return peer;
}

void Peers::stop_using(const std::string& address, OpId op) {
  peers_.at(address).users.erase(op);
  drop_if_unused(address);
}

std::set<OpId> Peers::connected(const std::string& address, SessionId session, wire::Abilities abilities) {
  Peer& peer = peers_.at(address);
  peer = {.session = session, .abilities = abilities, .users = std::move(peer.users)};
  address_of_[session] = address;
  return peer.users;
}

std::set<OpId> Peers::dial_failed(const std::string& address, const Error& error, Time now) {
  Peer& peer = peers_.at(address);
  peer.dialing = false;
  peer.problem = error.what();
  return retry_later(address, now);
}

std::set<OpId> Peers::disconnected(SessionId session, Time now) {
  const auto address = address_of_.extract(session);
  if (!address) return {};
  peers_.at(address.mapped()).session = 0;
  return retry_later(address.mapped(), now);
}

void Peers::tick(Time now) {
  while (const auto address = retries_.pop(now)) dial(*address);
}

void Peers::dial(const std::string& address) {
  peers_.at(address).dialing = true;
  retries_.clear(address);
  actions_.emplace_back(Dial{address});
}

std::set<OpId> Peers::retry_later(const std::string& address, Time now) {
  Peer& peer = peers_.at(address);
  peer.pause = std::clamp(2 * peer.pause, kFirstPause, kLongestPause);
  retries_.set(address, now + peer.pause);
  std::set<OpId> users = peer.users;
  drop_if_unused(address);
  return users;
}

void Peers::drop_if_unused(const std::string& address) {
  const Peer& peer = peers_.at(address);
  if (peer.session != 0 || peer.dialing || !peer.users.empty()) return;
  retries_.clear(address);
  peers_.erase(address);
}

}  // namespace towline::protocol
