#include "protocol/watches.h"

#include <map>

#include "protocol/deliveries.h"
#include "protocol/errors.h"

namespace towline::protocol::watches {
namespace {

struct Watch final : Operation::Details {
  std::function<void(Event)> on_event;
  /// The ranks that each given address named last.
  std::map<std::string, std::vector<std::string>> rosters;
  /// The given addresses and their ranks.
  std::map<std::string, PeerUse> dialled;
  std::map<SessionId, std::string> subscribed;
  std::set<SessionId> unconfirmed;
  /// The addresses whose loss has been reported.
  std::set<std::string> lost;
  bool has_started = false;
};

Watch& watch_of(const Operation& op) { return static_cast<Watch&>(*op.details); }

void tell(State& state, RemoteRequestId subscriber, const Event& event) {
  state.send(subscriber.session, wire::Notice{subscriber.request, event.kind, event.key, event.group,
                                              event.content, event.error});
}

// A new listener is first told what can be taken now.
void replay(State& state, std::function<void(const Event&)> listener, std::function<void()> then) {
  std::vector<Id> ready = state.deliveries.find(Filter{});
  std::erase_if(ready, [&](Id id) { return state.deliveries.find(id)->state != DeliveryState::kReady; });
  const auto visit = [&state, listener = std::move(listener)](Id id) {
    if (const Delivery* delivery = state.deliveries.find(id))
      listener(deliveries::event_of(Event::Kind::kReady, *delivery));
  };
  state.sweep(std::move(ready), visit, std::move(then));
}

void watch_here(State& state, Operation& op) {
  state.local_watches.push_back(op.in_line);
  replay(state, watch_of(op).on_event, [&state, id = op.id] {
    if (Operation* still = state.ops.find(id); still != nullptr && !still->is_ending())
      report_start(state, *still);
  });
}

void dial_only(State& state, const Operation& op, const std::set<std::string>& addresses) {
  Watch& watch = watch_of(op);
  for (const std::string& address : addresses) {
    if (!watch.dialled.contains(address)) state.peers.use(watch.dialled[address], address, op.id, state.now);
  }
  std::erase_if(watch.dialled, [&](const auto& entry) { return !addresses.contains(entry.first); });
  std::erase_if(watch.lost, [&](const std::string& address) { return !addresses.contains(address); });
}

void start_if_settled(State& state, Operation& op) {
  const Watch& watch = watch_of(op);
  const auto is_settled = [&](const auto& entry) {
    return entry.second.peer->session != nullptr || watch.lost.contains(entry.first);
  };
  if (watch.unconfirmed.empty() && std::ranges::all_of(watch.dialled, is_settled)) report_start(state, op);
}

}  // namespace

std::unique_ptr<Operation::Details> details(const std::vector<std::string>& addresses,
                                            std::function<void(Event)> on_event) {
  auto watch = std::make_unique<Watch>();
  watch->on_event = std::move(on_event);
  for (const std::string& address : addresses) watch->rosters[address] = {};
  return watch;
}

void start(State& state, Operation& op) {
  state.ops.set_role(op, Role::kWatch);
  if (watch_of(op).rosters.empty()) return watch_here(state, op);
  if (state.remote_watches++ >= kMaxWatches) {
    return stop(state, op,
                make_error(Code::kUnavailable, Reason::kLimit,
                           "the node has too many watches of other nodes; the limit is ", kMaxWatches,
                           ", so close some"));
  }
  state.timers.set(op, state.now + state.peer_timeout);
  on_connected(state, op);
}

void on_connected(State& state, Operation& op) {
  Watch& watch = watch_of(op);
  std::set<std::string> ranks;
  for (auto& [address, roster] : watch.rosters) {
    const Peer* peer = state.peers.find(address);
    if (peer != nullptr && peer->has_named_its_ranks())
      roster = peer->ranks.empty() ? std::vector{address} : peer->ranks;
    ranks.insert(roster.begin(), roster.end());
  }
  std::set<std::string> needed = ranks;
  for (const auto& [address, roster] : watch.rosters) needed.insert(address);
  dial_only(state, op, needed);

  std::set<std::uint64_t> incarnations;
  std::erase_if(watch.subscribed, [&](const auto& entry) {
    const Session* session = state.open_session(entry.first);
    if (session != nullptr && ranks.contains(entry.second))
      return incarnations.insert(session->incarnation), false;
    state.send(entry.first, wire::Subscribe{op.id, false});
    watch.unconfirmed.erase(entry.first);
    return true;
  });
  for (const auto& [address, use] : watch.dialled) {
    const Session* session = use.peer->session;
    if (session == nullptr) continue;
    watch.lost.erase(address);
    if (!ranks.contains(address) || !incarnations.insert(session->incarnation).second) continue;
    watch.subscribed.emplace(session->id, address);
    watch.unconfirmed.insert(session->id);
    state.send(session->id, wire::Subscribe{op.id, true});
  }
  start_if_settled(state, op);
}

void on_lost(State& state, Operation& op, const std::string& address, const Error& why, bool is_lasting) {
  Watch& watch = watch_of(op);
  if (is_lasting && !watch.has_started) return stop(state, op, of_peer("at", address, why));
  std::erase_if(watch.subscribed,
                [&](const auto& entry) { return state.open_session(entry.first) == nullptr; });
  std::erase_if(watch.unconfirmed, [&](SessionId session) { return !watch.subscribed.contains(session); });
  if (watch.lost.insert(address).second) {
    watch.on_event({.kind = Event::Kind::kPeerLost, .address = address, .error = of_peer(address, why)});
  }
  start_if_settled(state, op);
}

void on_ack(State& state, Operation& op, SessionId session) {
  if (watch_of(op).unconfirmed.erase(session) > 0) start_if_settled(state, op);
}

void on_notice(State& state, const Session& session, const wire::Notice& notice) {
  if (std::max({notice.key.size(), notice.group.size(), notice.content.size()}) > wire::kMaxKeyBytes)
    malformed("a notice is malformed");
  const Operation* op = state.ops.find(notice.request);
  if (op == nullptr || op->role != Role::kWatch || !watch_of(*op).subscribed.contains(session.id)) return;
  watch_of(*op).on_event(
      {notice.kind, session.address, notice.key, notice.group, notice.content, notice.why});
}

void report_start(State& state, Operation& op) {
  state.timers.clear(op);
  if (!std::exchange(watch_of(op).has_started, true)) state.emit(Action::Kind::kReport, op.id);
}

void stop(State& state, Operation& op, const Error& why) {
  Watch& watch = watch_of(op);
  for (const auto& [session, address] : watch.subscribed) state.send(session, wire::Subscribe{op.id, false});
  watch.dialled.clear();
  op.in_line.unlink();
  state.remote_watches -= watch.rosters.empty() ? 0 : 1;
  state.finish(op, watch.has_started ? std::nullopt : Outcome(why));
}

void on_subscribe(State& state, Session& session, const wire::Subscribe& subscribe) {
  if (!subscribe.on) {
    session.watches.erase(subscribe.request);
    if (session.watches.empty()) state.watchers.erase(session.id);
    return;
  }
  if (session.watches.size() >= kMaxWatches)
    fail(Code::kRefused, Reason::kLimit, "a node may have at most ", kMaxWatches, " watches here");
  session.watches.insert(subscribe.request);
  state.watchers.insert(session.id);
  const RemoteRequestId subscriber{session.id, subscribe.request};
  replay(
      state, [&state, subscriber](const Event& event) { tell(state, subscriber, event); },
      [&state, subscriber] { state.send(subscriber.session, wire::Ack{subscriber.request}); });
}

void publish(State& state, const Event& event) {
  for (const Operation& op : state.local_watches) watch_of(op).on_event(event);
  if (event.kind == Event::Kind::kPeerLost) return;
  for (const SessionId session : state.watchers) {
    for (const wire::RequestId request : state.peers.session(session)->watches)
      tell(state, {session, request}, event);
  }
}

}  // namespace towline::protocol::watches
