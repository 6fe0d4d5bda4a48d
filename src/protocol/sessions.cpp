#include "protocol/sessions.h"

#include "base/safeguard.h"
#include "protocol/cancels.h"
#include "protocol/deliveries.h"
#include "protocol/errors.h"
#include "protocol/follows.h"
#include "protocol/offers.h"
#include "protocol/pulls.h"
#include "protocol/pushes.h"
#include "protocol/relays.h"
#include "protocol/returns.h"
#include "protocol/watches.h"
#include "protocol/writes.h"

namespace towline::protocol::sessions {
namespace {

constexpr int kBeatsPerTimeout = 5;
constexpr Duration kShortestInterval = std::chrono::milliseconds(10);

// Calls `visit` for each operation that needs the address and is still wanted.
void for_users(State& state, const Peer& peer, std::function<void(Operation&)> visit) {
  state.sweep(peer.user_ids(), [&state, visit = std::move(visit)](OpId id) {
    if (Operation* op = state.ops.find(id); op != nullptr && !op->is_ending()) visit(*op);
  });
}

void on_lost(State& state, Operation& op, const std::string& address, const Error& why) {
  if (op.role == Role::kPull && op.use.link.is_linked() && !TOWLINE_WITHOUT(ending_gets_with_session))
    pulls::fail(state, op, why);
  // A rank that dies with the item is still a failure: its fellows could not use the item without it.
  if (op.role == Role::kPush) pushes::fail(state, op, why, address);
  if (op.role == Role::kWrite) writes::fail(state, op, why);
  if (op.role == Role::kFollow) follows::on_lost(state, op, why);
  if (op.role == Role::kCancel) cancels::on_lost(state, op, address, why);
  if (op.role == Role::kWatch) watches::on_lost(state, op, address, why, false);
}

void report_direct_reads(State& state, Session& session) {
  if (session.unreported_bytes > 0)
    state.send(session.id, wire::BytesRead{std::exchange(session.unreported_bytes, 0)});
}

std::vector<Id> requests_of(const Session& session) {
  std::vector<Id> ids;
  for (const auto* requests : {&session.landings, &session.leases, &session.senders, &session.relays}) {
    for (const auto& [request, id] : *requests) ids.push_back(id);
  }
  return ids;
}

void end_request(State& state, Id id, const Error& why, const Error& blamed) {
  if (Operation* landing = state.ops.find(id)) pulls::fail(state, *landing, why);
  if (Lease* lease = state.leases.all.find(id)) offers::end_lease(state, *lease, false);
  if (Sender* sender = state.deliveries.senders.find(id)) deliveries::on_sender_lost(state, *sender, blamed);
  if (Relay* relay = state.deliveries.relays.find(id)) relays::end(state, *relay);
}

}  // namespace

Session& open(State& state, SessionId id, Peer* dialled, Duration their_timeout) {
  Session& session = state.peers.open(id, dialled);
  session.interval =
      std::max(std::min(state.peer_timeout, their_timeout) / kBeatsPerTimeout, kShortestInterval);
  session.heard = state.now;
  session.next_beat = state.now + session.interval;
  schedule(state, session);
  return session;
}

void schedule(State& state, Session& session) {
  state.heartbeats.set(session, std::min(session.next_beat, writes::next_renewal(session)));
}

void on_timer(State& state, Session& session) {
  const Time now = state.now;
  if (now >= session.next_beat) {
    // A beat this late means that this node stalled, and has not read what the peer sent meanwhile.
    // The peer gets two intervals to be heard: once, so that a node that always runs late still judges.
    if (now - session.next_beat > session.interval && !session.is_excused &&
        !TOWLINE_WITHOUT(own_stall_allowance)) {
      session.heard = std::max(session.heard, now - state.peer_timeout + 2 * session.interval);
      session.is_excused = true;
    }
    if (TOWLINE_WITHOUT(silence_verdict)) session.heard = now;
    if (now - session.heard >= state.peer_timeout) {
      const std::string limit = format_duration(state.peer_timeout);
      return leave(state, session.id,
                   make_error(Code::kPeerLost, Reason::kPeerSilent, "the peer was silent for ", limit,
                              " (peer_timeout)"),
                   make_error(Code::kExpired, Reason::kLeaseEnded, "the peer ended the session after ", limit,
                              " without word from this node"));
    }
    state.send(session.id, wire::Heartbeat{to_wire(now)});
    report_direct_reads(state, session);
    session.next_beat = std::min(now + session.interval, session.heard + state.peer_timeout);
  }
  if (now >= writes::next_renewal(session))
    state.send(session.id, wire::Permit{writes::renew(state, session)});
  schedule(state, session);
}

void close(State& state, SessionId id, const Error& why, bool is_trouble) {
  Session* session = state.open_session(id);
  if (session == nullptr) return;
  session->is_open = false;
  session->ending = why;
  session->is_trouble = is_trouble;
  if (is_trouble) ++state.peers_dropped;
  state.heartbeats.clear(*session);
  state.watchers.erase(id);
  const std::string& address = session->address;
  if (Peer* peer = std::exchange(session->dialled, nullptr)) {
    state.peers.retry_later(*peer, state.now);
    for_users(state, *peer, [&state, address, why](Operation& op) { on_lost(state, op, address, why); });
  }
  const Error blamed = of_peer("from", address, why);
  state.sweep(requests_of(*session),
              [&state, why, blamed](Id request) { end_request(state, request, why, blamed); });
  if (!address.empty()) {
    watches::publish(state,
                     {.kind = Event::Kind::kPeerLost, .address = address, .error = of_peer(address, why)});
  }
  state.emit(Action::Kind::kHangUp, id);
  state.later([&state, id] { state.emit(Action::Kind::kEraseSession, id); });
}

void leave(State& state, SessionId id, const Error& here, const Error& there) {
  if (Session* session = state.open_session(id)) report_direct_reads(state, *session);
  state.send(id, wire::Goodbye::of(there));
  close(state, id, here, !state.is_closing);
}

void on_contact(State& state, const Peer& peer) {
  for_users(state, peer, [&state](Operation& op) {
    if (op.role == Role::kPull && !returns::serve(state, op)) pulls::on_connected(state, op);
    if (op.role == Role::kPush) pushes::advance(state, op);
    if (op.role == Role::kWrite) writes::on_connected(state, op);
    if (op.role == Role::kFollow) follows::on_connected(state, op);
    if (op.role == Role::kCancel) cancels::on_connected(state, op);
    if (op.role == Role::kWatch) watches::on_connected(state, op);
  });
}

void on_unreachable(State& state, const Peer& peer) {
  for_users(
      state, peer,
      [&state, address = peer.address, why = peer.why_absent(), is_lasting = peer.is_lasting](Operation& op) {
        if (op.role == Role::kPull && op.stage == Stage::kConnecting) pulls::on_unreachable(state, op);
        if (op.role == Role::kPush) pushes::on_unreachable(state, op, address, why, is_lasting);
        if (op.role == Role::kWrite && op.session == 0) writes::fail(state, op, why);
        if (op.role == Role::kFollow && is_lasting) follows::on_lost(state, op, why);
        if (op.role == Role::kCancel && is_lasting) cancels::on_lost(state, op, address, why);
        if (op.role == Role::kWatch) watches::on_lost(state, op, address, why, is_lasting);
      });
}

Outcome check_incarnation(const Operation& op, const Session& session) {
  const std::uint64_t wanted = op.remote.incarnation;
  if (wanted == 0 || wanted == session.incarnation || TOWLINE_WITHOUT(incarnation_of_a_call))
    return std::nullopt;
  return make_error(Code::kPeerLost, Reason::kPeerClosed,
                    "the peer has ended, and another node has its address");
}

void count_sent(State& state, SessionId id, std::uint64_t bytes) {
  Session* session = state.open_session(id);
  if (session == nullptr) return;
  session->bytes_sent += bytes;
  state.bytes_sent.at(static_cast<std::size_t>(state.outbox->transport(id))) += bytes;
}

}  // namespace towline::protocol::sessions
