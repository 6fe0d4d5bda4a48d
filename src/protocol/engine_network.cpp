// Passes what the network reports to the parts of the engine that it concerns.
#include "base/options.h"
#include "base/overloaded.h"
#include "base/safeguard.h"
#include "protocol/engine.h"

namespace towline::protocol {
namespace {

std::optional<std::string> unless_empty(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

}  // namespace

void Engine::introduced(SessionId session, std::string address, wire::Abilities abilities) {
  pushers_.emplace(session, Pusher{std::move(address), abilities});
}

void Engine::opened(const std::string& address, Peers::Contact contact, Duration their_timeout) {
  sessions_.open(contact.session, their_timeout);
  writes_.on_opened(contact.session, contact.clock);
  std::set<OpId> users = peers_.connected(address, std::move(contact));
  serve_after_dial(address, users);
  on_contact(users);
}

void Engine::on_contact(const std::set<OpId>& users) {
  for (const OpId op : users) {
    if (pulls_.contains(op)) pulls_.on_connected(op);
    if (pushes_.contains(op)) pushes_.on_connected(op);
    if (writes_.contains(op)) writes_.on_connected(op);
    if (remote_cancels_.contains(op)) remote_cancels_.on_connected(op);
    if (watches_.contains(op)) watches_.on_connected(op);
  }
}

void Engine::dial_failed(const std::string& address, const Error& why, bool lasting) {
  std::set<OpId> users = peers_.dial_failed(address, why);
  // A node that refuses this one is there, and may be a successor.
  lasting ? void(retries_.erase(address)) : serve_after_dial(address, users);
  for (const OpId op : users) {
    if (pulls_.contains(op)) pulls_.on_unreachable(op, why, lasting);
    if (pushes_.contains(op)) pushes_.on_unreachable(op, address, why, lasting);
    if (writes_.contains(op)) writes_.fail(op, why);
    if (remote_cancels_.contains(op) && lasting) remote_cancels_.on_lost(op, address, why);
    if (watches_.contains(op)) watches_.on_lost(op, address, why, lasting);
  }
}

void Engine::closed(SessionId session, const Error& why, bool is_trouble) {
  if (!sessions_.close(session)) return;
  offers_.on_session_closed(session);
  watches_.on_session_closed(session);
  std::string address = peers_.address_of(session);
  for (const OpId op : peers_.disconnected(session)) {
    if (pulls_.contains(op) && !TOWLINE_WITHOUT(ending_gets_with_session)) pulls_.fail(op, why);
    if (pushes_.contains(op)) pushes_.on_lost(op, address, why);
    if (writes_.contains(op)) writes_.fail(op, why);
    if (remote_cancels_.contains(op)) remote_cancels_.on_lost(op, address, why);
    if (watches_.contains(op)) watches_.on_lost(op, address, why, false);
  }
  writes_.on_session_closed(session);
  if (const auto gone = pushers_.extract(session)) {
    address = gone.mapped().address;
    raw_requests_.on_session_closed(session, why);
    deliveries_.on_session_closed(session, make_error(why.code(), "from ", address, ": ", why.what()));
  }
  if (!address.empty()) watches_.publish({.kind = Event::Kind::kPeerLost, .address = address, .error = why});
  context_.emit(HangUp{session, why, is_trouble});
}

void Engine::received(SessionId session, wire::Message message) {
  if (!sessions_.contains(session)) return;
  if (const Outcome problem = attempt([&] { route(session, message); })) {
    end_session(session, *problem, *problem);
  }
}

void Engine::route(SessionId session, wire::Message& message) {
  const Overloaded handlers{
      [&](wire::Heartbeat& beat) { writes_.on_heartbeat(session, beat.clock); },
      [&](wire::Goodbye& goodbye) { closed(session, goodbye.error()); },
      [&](wire::Roster& roster) {
        check_roster(roster.ranks);
        on_contact(peers_.set_ranks(session, std::move(roster.ranks)));
      },
      [&](wire::Get& get) { on_get(session, std::move(get)); },
      [&](wire::Release& release) {
        if (release.corrupt) shelf_.distrust(offers_.item_of({session, release.request}));
        offers_.on_release(session, release);
      },
      [&](wire::Grant& grant) { pulls_.on_grant(session, std::move(grant)); },
      [&](wire::Deny& deny) { pulls_.on_deny(session, deny); },
      [&](wire::Announce& announce) {
        deliveries_.on_announce(session, pusher(session).abilities, std::move(announce));
      },
      [&](wire::Commit& commit) { deliveries_.on_commit({session, commit.request}); },
      [&](wire::Settle& settle) {
        deliveries_.on_settle({session, settle.request}, settle.verdict, settle.reason);
      },
      [&](wire::Progress& progress) { pushes_.on_progress(session, progress); },
      [&](wire::Cancel& request) {
        const std::size_t longest = std::max(request.key.size(), request.group.size());
        if (longest == 0 || longest > wire::kMaxKeyBytes) fail(Code::kRefused, "a cancel is malformed");
        const Cancelled cancelled = cancel({unless_empty(request.key), unless_empty(request.group)},
                                           Error(Code::kCancelled, "cancelled by another node"));
        context_.send(session, wire::Ack{request.request, cancelled.ops.size() + cancelled.deliveries});
      },
      [&](wire::Subscribe& subscribe) {
        watches_.on_subscribe(session, subscribe, subscribe.on ? deliveries_.ready() : std::vector<Event>());
      },
      [&](wire::Ack& ack) {
        remote_cancels_.on_ack(session, ack);
        watches_.on_ack(session, ack);
      },
      [&](wire::Notice& notice) { watches_.on_notice(session, notice); },
      [&](wire::Read& read) { raw_requests_.on_read(session, read); },
      [&](wire::Write& write) {
        raw_requests_.on_write(session, pusher(session).abilities, std::move(write));
      },
      [&](wire::Permit& permit) {
        pusher(session);
        context_.emit(Extend{session, from_wire(permit.until)});
      },
      [&](wire::Revoke& revoke) { raw_requests_.on_revoke({session, revoke.request}); },
      [&](wire::Written& written) { writes_.on_written(session, written); },
      [](auto&) { fail(Code::kRefused, "a message came out of turn"); },
  };
  std::visit(handlers, message);
}

void Engine::on_get(SessionId session, wire::Get get) {
  const bool asks_the_store = is_store_ && !closing_ && get.push == 0;
  const auto parcel = asks_the_store ? shelf_.find_full(get.key) : std::nullopt;
  if (asks_the_store) shelf_.count_request(parcel.has_value());
  if (!parcel) return offers_.on_get(session, std::move(get));
  offers_.check_unused({session, get.request});
  const OpId op = new_id();
  shelf_.hold_for(op, *parcel);
  const Shelf::Parcel& held = shelf_.at(*parcel);
  context_.emit(Fill{op, held.slot, held.manifest, held.checksum});
  offers_.lend_once(op, {session, get.request}, get.abilities, std::move(get.select));
}

const Engine::Pusher& Engine::pusher(SessionId session) const {
  const auto found = pushers_.find(session);
  if (found == pushers_.end()) fail(Code::kRefused, "a push came before its sender's introduction");
  return found->second;
}

void Engine::end_session(SessionId session, const Error& here, const Error& there) {
  context_.send(session, wire::Goodbye::of(there));
  closed(session, here, !closing_);
}

}  // namespace towline::protocol
