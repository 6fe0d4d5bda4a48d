#include "protocol/watches.h"

#include <algorithm>

namespace towline::protocol {

void Watches::watch_here(OpId op, const std::vector<Event>& ready) {
  here_.insert(op);
  for (const Event& event : ready) context_.emit(Notify{op, event});
  context_.emit(Finish{op, std::nullopt});
}

void Watches::on_subscribe(SessionId session, const wire::Subscribe& subscribe,
                           const std::vector<Event>& ready) {
  const RemoteRequestId subscriber{session, subscribe.request};
  std::set<wire::RequestId>& requests = subscribers_[session];
  if (!subscribe.on) {
    requests.erase(subscribe.request);
    if (requests.empty()) subscribers_.erase(session);
    return;
  }
  if (requests.size() >= kMaxWatches)
    fail(Code::kRefused, "a node may have at most ", kMaxWatches, " watches here");
  requests.insert(subscribe.request);
  for (const Event& event : ready) tell(subscriber, event);
  context_.send(session, wire::Ack{subscribe.request});
}

void Watches::on_session_closed(SessionId session) { subscribers_.erase(session); }

void Watches::publish(const Event& event) {
  for (const OpId op : here_) context_.emit(Notify{op, event});
  if (event.kind == Event::Kind::kPeerLost) return;
  for (const auto& [session, requests] : subscribers_) {
    for (const wire::RequestId request : requests) tell({session, request}, event);
  }
}

void Watches::watch(OpId op, const std::vector<std::string>& addresses) {
  if (elsewhere_.size() >= kMaxWatches) {
    fail(Code::kUnavailable, "the node has too many watches of other nodes; the limit is ", kMaxWatches,
         ", so close some");
  }
  Watch& watch = elsewhere_[op];
  for (const std::string& address : addresses) watch.rosters[address] = {};
  dial_only(op, {addresses.begin(), addresses.end()});
  timers_.set(op, context_.now + patience_);
  on_connected(op);
}

void Watches::on_connected(OpId op) {
  Watch& watch = elsewhere_.at(op);
  std::set<std::string> ranks;
  for (auto& [address, roster] : watch.rosters) {
    const Peers::Contact& contact = peers_.at(address).contact;
    if (contact.has_named_its_ranks()) roster = contact.ranks.empty() ? std::vector{address} : contact.ranks;
    ranks.insert(roster.begin(), roster.end());
  }
  std::set<std::string> needed = ranks;
  for (const auto& [address, roster] : watch.rosters) needed.insert(address);
  dial_only(op, needed);

  std::set<std::uint64_t> incarnations;
  for (const SessionId session : keys_of(watch.subscribed)) {
    if (ranks.contains(watch.subscribed.at(session))) {
      incarnations.insert(peers_.at(watch.subscribed.at(session)).contact.incarnation);
      continue;
    }
    context_.send(session, wire::Subscribe{op, false});
    watch.subscribed.erase(session);
    watch.unconfirmed.erase(session);
  }
  for (const std::string& address : needed) {
    const Peers::Contact& contact = peers_.at(address).contact;
    if (contact.session == 0) continue;
    watch.lost.erase(address);
    if (!ranks.contains(address) || !incarnations.insert(contact.incarnation).second) continue;
    watch.subscribed.emplace(contact.session, address);
    watch.unconfirmed.insert(contact.session);
    context_.send(contact.session, wire::Subscribe{op, true});
  }
  start_if_settled(op);
}

void Watches::dial_only(OpId op, const std::set<std::string>& addresses) {
  Watch& watch = elsewhere_.at(op);
  for (const std::string& address : addresses) {
    if (!watch.dialled.contains(address)) peers_.use(address, op);
  }
  for (const std::string& address : std::exchange(watch.dialled, addresses)) {
    if (addresses.contains(address)) continue;
    peers_.stop_using(address, op);
    watch.lost.erase(address);
  }
}

void Watches::on_lost(OpId op, const std::string& address, const Error& why, bool lasting) {
  Watch& watch = elsewhere_.at(op);
  if (lasting && !watch.started) return stop(op, make_error(why.code(), "at ", address, ": ", why.what()));

  std::erase_if(watch.subscribed, [&](const auto& entry) { return entry.second == address; });
  std::erase_if(watch.unconfirmed, [&](SessionId session) { return !watch.subscribed.contains(session); });
  if (watch.lost.insert(address).second) {
    context_.emit(Notify{op, {.kind = Event::Kind::kPeerLost, .address = address, .error = why}});
  }
  start_if_settled(op);
}

void Watches::on_ack(SessionId session, const wire::Ack& ack) {
  const auto found = elsewhere_.find(ack.request);
  if (found != elsewhere_.end() && found->second.unconfirmed.erase(session) > 0) {
    start_if_settled(ack.request);
  }
}

void Watches::on_notice(SessionId session, const wire::Notice& notice) {
  if (std::max({notice.key.size(), notice.group.size(), notice.content.size()}) > wire::kMaxKeyBytes) {
    fail(Code::kRefused, "a notice is malformed");
  }
  const auto found = elsewhere_.find(notice.request);
  if (found == elsewhere_.end() || !found->second.subscribed.contains(session)) return;
  Event event{notice.kind, found->second.subscribed.at(session), notice.key, notice.group, notice.content};
  if (notice.kind == Event::Kind::kFailed) event.error = Error(notice.code, printable(notice.reason));
  context_.emit(Notify{notice.request, std::move(event)});
}

void Watches::stop(OpId op, const Error& why) {
  if (here_.erase(op) == 0) {
    start(op, why);
    Watch& watch = elsewhere_.at(op);
    for (const auto& [session, address] : watch.subscribed) {
      context_.send(session, wire::Subscribe{op, false});
    }
    dial_only(op, {});
    elsewhere_.erase(op);
  }
  context_.emit(Forget{op});
}

void Watches::stop_all(const Error& why) {
  while (!here_.empty()) stop(*here_.begin(), why);
  while (!elsewhere_.empty()) stop(elsewhere_.begin()->first, why);
}

void Watches::tick() {
  while (const auto op = timers_.pop(context_.now)) start(*op, std::nullopt);
}

void Watches::tell(RemoteRequestId subscriber, const Event& event) {
  wire::Notice notice{subscriber.request, event.kind, event.key, event.group, event.content};
  if (event.error) {
    notice.code = event.error->code();
    notice.reason = event.error->what();
  }
  context_.send(subscriber.session, std::move(notice));
}

void Watches::start_if_settled(OpId op) {
  const Watch& watch = elsewhere_.at(op);
  const auto is_settled = [&](const std::string& address) {
    return peers_.at(address).contact.session != 0 || watch.lost.contains(address);
  };
  if (watch.unconfirmed.empty() && std::ranges::all_of(watch.dialled, is_settled)) start(op, std::nullopt);
}

void Watches::start(OpId op, const Outcome& outcome) {
  timers_.clear(op);
  if (!std::exchange(elsewhere_.at(op).started, true)) context_.emit(Finish{op, outcome});
}

}  // namespace towline::protocol
