#include "node/session_table.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include "base/safeguard.h"

namespace towline {
namespace {

// Past this, a peer that has taken nothing for peer_timeout is asking without reading the answers.
constexpr std::size_t kMaxBacklog = 256 * kMiB;

// Zero on a Unix socket.
Duration round_trip_of(const net::Stream& stream) {
  tcp_info info{};
  socklen_t length = sizeof info;
  ::getsockopt(stream.fd(), IPPROTO_TCP, TCP_INFO, &info, &length);
  return std::chrono::microseconds(info.tcpi_rtt);
}

}  // namespace

std::string Session::findings() const {
  std::string text = local_peer                          ? local_peer->findings()
                     : peer.rdma                         ? peer.rdma->findings()
                     : peer.transport == Transport::kShm ? "same host; the peer's own stats say how it reads"
                                                         : peer.why_tcp;
  if (!data.shortfall().empty()) text += ". It has fewer streams than were wanted: " + data.shortfall();
  return text;
}

Session& SessionTable::add(Peer peer, net::Stream& stream, NetworkContext& context,
                           DataConnections::Owner& owner) {
  if (free_places_.empty()) {
    places_.emplace_back();
    free_places_.reserve(places_.capacity());
    unflushed_.reserve(places_.capacity());
    free_places_.push_back(places_.size() - 1);
  }
  const std::size_t place = free_places_.back();
  peer.session = ++last_serial_ * kFirstId + place;
  peer.round_trip = round_trip_of(stream);
  progress_.poller().watch(stream.fd(), peer.session);
  auto session = std::make_unique<Session>(std::move(peer), std::move(stream), context, owner);
  if (!session->peer.dialled) by_ticket_.emplace(session->peer.ticket, session.get());
  free_places_.pop_back();
  return *(places_[place] = std::move(session));
}

void SessionTable::remove(Session& session) {
  const protocol::SessionId id = session.peer.session;
  session.connection->flush();
  if (held_ == id) push();
  if (session.is_paused) session.connection->stream().socket().shut_down();
  progress_.poller().forget(session.connection->stream().fd());
  progress_.forget(id);
  if (session.is_unflushed) std::erase(unflushed_, id);
  if (!session.peer.dialled) by_ticket_.erase(session.peer.ticket);
  free_places_.push_back(id % kFirstId);
  places_[id % kFirstId].reset();
}

Session* SessionTable::find_accepted(std::uint64_t ticket) const {
  const auto found = TOWLINE_WITHOUT(ticket_check) ? by_ticket_.begin() : by_ticket_.find(ticket);
  return found == by_ticket_.end() ? nullptr : found->second;
}

std::optional<std::pair<protocol::SessionId, Error>> SessionTable::flush(Duration peer_timeout) {
  while (!unflushed_.empty()) {
    Session& session = *places_[unflushed_.back() % kFirstId];
    unflushed_.pop_back();
    session.is_unflushed = false;
    if (session.connection->backlog() == 0 && !session.awaits_room) continue;
    if (const Outcome problem = attempt([&] { flush(session, peer_timeout); }))
      return std::pair(session.peer.session, *problem);
  }
  return std::nullopt;
}

void SessionTable::flush(Session& session, Duration peer_timeout) {
  net::Connection& connection = *session.connection;
  const protocol::SessionId id = session.peer.session;
  const bool can_wait = !std::exchange(session.is_urgent, false) && !session.awaits_room;
  const bool holds = can_wait && !connection.stream().is_local() && progress_.is_dozing();
  connection.flush(holds);
  if (held_ != id) push();
  held_ = holds ? id : 0;
  const bool awaits_room = connection.needs_a_writable_socket();
  if (std::exchange(session.awaits_room, awaits_room) != awaits_room && !session.is_paused)
    progress_.poller().watch(connection.stream().fd(), id, awaits_room);
  if (connection.backlog() > kMaxBacklog && Clock::now() - connection.moved_at() > peer_timeout)
    fail(Code::kPeerLost, Reason::kPeerSilent, "the peer has stopped reading its connection");
}

void SessionTable::push() {
  if (held_ == 0) return;
  if (const Session* session = find(std::exchange(held_, 0))) session->connection->stream().socket().push();
}

void SessionTable::pause(Session& session) {
  session.is_paused = true;
  progress_.poller().forget(session.connection->stream().fd());
  progress_.forget(session.peer.session);
  if (const auto& queue = session.connection->shm_queue()) queue->set_attended(false);
}

void SessionTable::resume(Session& session) {
  session.is_paused = false;
  progress_.poller().watch(session.connection->stream().fd(), session.peer.session, session.awaits_room);
}

}  // namespace towline
