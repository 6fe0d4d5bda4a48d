#include "protocol/engine.h"

#include "base/overloaded.h"

namespace towline::protocol {
namespace {

Error node_closed() { return {Code::kCancelled, "the node was closed"}; }

}  // namespace

Engine::Engine(const Options& options)
    : peer_timeout_(to_duration(options.peer_timeout, "peer_timeout")),
      sessions_(peer_timeout_, actions_),
      admission_(options.pool, options.receive_share),
      offers_(to_duration(options.max_lease, "max_lease"), actions_),
      pulls_(peer_timeout_, to_duration(options.max_lease, "max_lease"), admission_, actions_) {}

std::optional<Action> Engine::next_action() {
  if (actions_.empty()) settle_admission();
  if (actions_.empty()) return std::nullopt;
  Action action = std::move(actions_.front());
  actions_.pop_front();
  return action;
}

Time Engine::next_deadline() const {
  return std::min({sessions_.next_deadline(), admission_.next_deadline(), offers_.next_deadline(),
                   pulls_.next_deadline()});
}

void Engine::tick() {
  // First, so that a get that ran out of time for lack of room says so.
  settle_admission();
  offers_.tick(now_);
  pulls_.tick(now_);
  while (const auto silent = sessions_.tick(now_)) {
    const std::string limit = format_duration(peer_timeout_);
    end_session(*silent, make_error(Code::kPeerLost, "the peer was silent for ", limit, " (peer_timeout)"),
                make_error(Code::kExpired, "the peer ended the session after ", limit,
                           " without word from this node"));
  }
}

void Engine::reserve(OpId op, Admission::Request request) {
  check_open();
  // A put must not wait for the room that its own earlier version holds, nor miss it once that is let go.
  const std::uint64_t held = offers_.copied_bytes(request.tag.key);
  if (held > 0 && admission_.lacks_only(request, held, offers_.lent_bytes())) {
    offers_.supersede(request.tag.key, now_);
    request.deadline = std::max(request.deadline, now_ + kFenceTimeout);
  }
  admission_.request(op, std::move(request));
}

void Engine::put(OpId op, Offers::Offer offer, OpId draft) {
  check_open();
  if (draft != 0 && drafts_.erase(draft) == 0) fail(Code::kCancelled, "cancelled while it was being copied");
  offers_.put(op, std::move(offer), now_);
}

void Engine::get(OpId op, Pulls::Request request) {
  check_open();
  pulls_.get(op, std::move(request), now_);
}

bool Engine::cancel(OpId op, const Error& why) {
  if (pulls_.contains(op)) return pulls_.fail(op, why, now_);
  if (drafts_.erase(op) > 0) return true;
  if (!admission_.withdraw(op)) return offers_.withdraw(op, why, now_);
  actions_.emplace_back(Finish{op, why});
  actions_.emplace_back(Forget{op});
  return true;
}

std::vector<OpId> Engine::find(const Filter& filter) const {
  std::vector<OpId> found = admission_.senders(filter);
  for (const auto& [op, tag] : drafts_) {
    if (filter.matches(tag)) found.push_back(op);
  }
  for (const auto& more : {offers_.find(filter), pulls_.find(filter)})
    found.insert(found.end(), more.begin(), more.end());
  return found;
}

void Engine::drain() {
  closing_ = true;
  for (const OpId op : admission_.senders({})) cancel(op, node_closed());
  offers_.retire_all(node_closed(), now_);
  pulls_.fail_waiting(node_closed(), now_);
}

void Engine::abort() {
  drain();
  for (const OpId op : find({})) cancel(op, node_closed());
  while (const auto session = sessions_.any()) {
    end_session(*session, node_closed(), Error(Code::kPeerLost, "the peer closed its node"));
  }
}

void Engine::accepted(SessionId session, Duration their_timeout) {
  sessions_.open(session, their_timeout, now_);
}

void Engine::opened(const std::string& address, SessionId session, Duration their_timeout,
                    wire::Abilities abilities) {
  sessions_.open(session, their_timeout, now_);
  pulls_.on_connected(address, session, abilities);
}

void Engine::dial_failed(const std::string& address, const Error& why, bool lasting) {
  pulls_.on_dial_failed(address, why, lasting, now_);
}

void Engine::received(SessionId session, wire::Message message) {
  if (!sessions_.contains(session)) return;
  const Overloaded route{
      [](wire::Heartbeat&) {},
      [&](wire::Get& get) { offers_.on_get(session, get, now_); },
      [&](wire::Release& release) { offers_.on_release(session, release, now_); },
      [&](wire::Grant& grant) { pulls_.on_grant(session, std::move(grant), now_); },
      [&](wire::Deny& deny) { pulls_.on_deny(session, deny, now_); },
      [&](wire::Goodbye& goodbye) { closed(session, Error(goodbye.code, printable(goodbye.reason))); },
      [](auto&) { fail(Code::kRefused, "a message came out of turn"); },
  };
  if (const Outcome problem = attempt([&] { std::visit(route, message); }))
    end_session(session, *problem, *problem);
}

void Engine::closed(SessionId session, const Error& why) {
  if (!sessions_.close(session)) return;
  offers_.on_session_closed(session, now_);
  pulls_.on_session_closed(session, why, now_);
  actions_.emplace_back(HangUp{session});
}

void Engine::check_open() const {
  if (closing_) fail(Code::kUnavailable, "the node is closed");
}

void Engine::report(Stats& stats) const {
  stats.pool_bytes = admission_.allocator().capacity();
  stats.pool_bytes_used = admission_.allocator().used();
  stats.pool_largest_gap = admission_.allocator().largest_gap();
  stats.pool_waiters = admission_.waiting();
  stats.offers = offers_.size();
  stats.leases = offers_.leases();
  stats.waiting_readers = offers_.waiting_readers();
  stats.gets = pulls_.size();
  stats.sessions = sessions_.size();
}

void Engine::end_session(SessionId session, const Error& here, const Error& there) {
  actions_.emplace_back(Send{session, wire::Goodbye{there.code(), there.what()}});
  closed(session, here);
}

void Engine::settle_admission() {
  while (const auto decision = admission_.decide(offers_.lent_bytes(), now_)) {
    const OpId op = decision->op;
    if (const auto* slot = std::get_if<Range>(&decision->slot)) {
      actions_.emplace_back(Reserved{op, *slot});
      if (decision->request.use == Use::kReceived) pulls_.on_room(op);
      if (decision->request.use == Use::kOffer) drafts_.emplace(op, decision->request.tag);
    } else if (!pulls_.fail(op, std::get<Error>(decision->slot), now_)) {
      actions_.emplace_back(Finish{op, std::get<Error>(decision->slot)});
      actions_.emplace_back(Forget{op});
    }
  }
}

}  // namespace towline::protocol
