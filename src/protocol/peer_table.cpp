#include "protocol/peer_table.h"

#include "base/safeguard.h"

namespace towline::protocol {
namespace {

constexpr Duration kFirstPause = std::chrono::milliseconds(5);
constexpr Duration kLongestPause = std::chrono::milliseconds(200);
constexpr unsigned kMostEarlyDials = 3;
// How long an address that nobody needs keeps its pause.
constexpr Duration kPauseMemory = std::chrono::seconds(1);

}  // namespace

Error Peer::why_absent() const {
  if (session != nullptr && ranks_later)
    return make_error(Code::kTimeout, Reason::kNoAnswer, "the peer has not named its ranks");
  return problem ? *problem : make_error(Code::kTimeout, Reason::kNoAnswer, "the peer does not answer");
}

std::vector<OpId> Peer::user_ids() const {
  std::vector<OpId> ids;
  for (const PeerUse& use : users) ids.push_back(use.op);
  return ids;
}

Peer& PeerTable::use(PeerUse& use, const std::string& address, OpId op, Time now, bool may_be_a_poll) {
  Peer* peer = find(address);
  if (peer == nullptr) {
    peer = &peers_.add(std::make_unique<Peer>());
    by_address_.emplace(peer->address = address, peer);
  }
  use.peer = peer;
  use.op = op;
  peer->users.push_back(use.link);
  if (peer->session != nullptr || peer->is_dialing) return *peer;
  const bool is_early = may_be_a_poll && now < peer->retry_at && !TOWLINE_WITHOUT(dial_pause_for_polls);
  if (!is_early || peer->early_dials++ < kMostEarlyDials) dial(*peer);
  return *peer;
}

Peer* PeerTable::find(const std::string& address) const {
  if (latest_peer_ != nullptr && latest_peer_->address == address) return latest_peer_;
  const auto found = by_address_.find(address);
  return found == by_address_.end() ? nullptr : latest_peer_ = found->second;
}

void PeerTable::dial(Peer& peer) {
  peer.is_dialing = true;
  timers_.clear(peer);
  dial_(peer.id);
}

void PeerTable::retry_later(Peer& peer, Time now) {
  peer.is_dialing = false;
  peer.session = nullptr;
  peer.pause = std::clamp(2 * peer.pause, kFirstPause, kLongestPause);
  timers_.set(peer, peer.retry_at = now + peer.pause);
}

void PeerTable::on_timer(Peer& peer, Time now) {
  if (!peer.users.empty()) return dial(peer);
  if (now < peer.retry_at + kPauseMemory) return timers_.set(peer, peer.retry_at + kPauseMemory);
  latest_peer_ = nullptr;
  by_address_.erase(peer.address);
  peers_.take(peer.id);
}

Session& PeerTable::open(SessionId id, Peer* peer) {
  Session& session = sessions_[id];
  session.id = id;
  session.dialled = peer;
  if (peer == nullptr) return session;
  session.address = peer->address;
  peer->session = &session;
  peer->is_dialing = false;
  peer->problem.reset();
  peer->pause = {};
  peer->early_dials = 0;
  return session;
}

Session* PeerTable::session(SessionId id) {
  if (latest_session_ != nullptr && latest_session_->id == id) return latest_session_;
  const auto found = sessions_.find(id);
  return found == sessions_.end() ? nullptr : latest_session_ = &found->second;
}

void PeerTable::erase(SessionId id) {
  latest_session_ = nullptr;
  sessions_.erase(id);
}

std::vector<SessionId> PeerTable::open_sessions() const {
  std::vector<SessionId> ids;
  for (const auto& [id, session] : sessions_) {
    if (session.is_open) ids.push_back(id);
  }
  return ids;
}

}  // namespace towline::protocol
