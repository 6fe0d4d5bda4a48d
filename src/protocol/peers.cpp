#include "protocol/peers.h"

namespace towline::protocol {
namespace {

constexpr Duration kFirstPause = std::chrono::milliseconds(5);
constexpr Duration kLongestPause = std::chrono::milliseconds(200);

}  // namespace

const Peers::Peer& Peers::use(const std::string& address, OpId op) {
  Peer& peer = peers_[address];
  peer.users.insert(op);
  if (peer.contact.session == 0 && !peer.dialing) dial(address);
  return peer;
}

void Peers::stop_using(const std::string& address, OpId op) {
  peers_.at(address).users.erase(op);
  drop_if_unused(address);
}

std::set<OpId> Peers::connected(const std::string& address, Contact contact) {
  address_of_[contact.session] = address;
  Peer& peer = peers_.at(address);
  peer = {.contact = std::move(contact), .users = std::move(peer.users)};
  if (peer.contact.ranks_later) peer.problem = "the peer has not named its ranks";
  return peer.users;
}

std::set<OpId> Peers::dial_failed(const std::string& address, const Error& error) {
  Peer& peer = peers_.at(address);
  peer.dialing = false;
  peer.problem = error.what();
  return retry_later(address);
}

std::set<OpId> Peers::disconnected(SessionId session) {
  const auto address = address_of_.extract(session);
  if (!address) return {};
  peers_.at(address.mapped()).contact = {};
  return retry_later(address.mapped());
}

std::string Peers::address_of(SessionId session) const {
  const auto found = address_of_.find(session);
  return found == address_of_.end() ? "" : found->second;
}

std::set<OpId> Peers::set_ranks(SessionId session, std::vector<std::string> ranks) {
  const auto address = address_of_.find(session);
  if (address == address_of_.end()) return {};
  Contact contact = at(address->second).contact;
  contact.ranks = std::move(ranks);
  contact.ranks_later = false;
  return connected(address->second, std::move(contact));
}

void Peers::tick() {
  while (const auto address = retries_.pop(context_.now)) dial(*address);
}

void Peers::dial(const std::string& address) {
  peers_.at(address).dialing = true;
  retries_.clear(address);
  context_.emit(Dial{address});
}

std::set<OpId> Peers::retry_later(const std::string& address) {
  Peer& peer = peers_.at(address);
  peer.pause = std::clamp(2 * peer.pause, kFirstPause, kLongestPause);
  retries_.set(address, context_.now + peer.pause);
  std::set<OpId> users = peer.users;
  drop_if_unused(address);
  return users;
}

void Peers::drop_if_unused(const std::string& address) {
  const Peer& peer = peers_.at(address);
  if (peer.contact.session != 0 || peer.dialing || !peer.users.empty()) return;
  retries_.clear(address);
  peers_.erase(address);
}

}  // namespace towline::protocol
