#include "protocol/pulls.h"

namespace towline::protocol {

void Pulls::get(OpId op, Request request, Time now) {
  Pull& pull = pulls_.emplace(op, Pull{std::move(request), now}).first->second;
  pull.deadline += pull.request.timeout;
  timers_.set(op, pull.waits() ? pull.deadline : now + peer_timeout_);
  const Peers::Peer& peer = peers_.use(pull.request.address, op);
  if (peer.session != 0) ask(op, peer);
}

bool Pulls::fail(OpId op, const Error& why, Time now) {
  const auto found = pulls_.find(op);
  if (found == pulls_.end() || found->second.stage >= Stage::kStopping) return false;
  Pull& pull = found->second;
  if (pull.stage != Stage::kCopying) {
    finish(op, why);
    return true;
  }
  pull.stage = Stage::kStopping;
  pull.outcome = why;
  timers_.set(op, now + kFenceTimeout);
  actions_.emplace_back(StopPull{op});
  return true;
}

void Pulls::fail_waiting(const Error& why, Time now) {
  for (const OpId op : find({})) {
    if (pulls_.at(op).stage < Stage::kCopying) fail(op, why, now);
  }
}

void Pulls::on_connected(const std::string& address, SessionId session, wire::Abilities abilities) {
  for (const OpId op : peers_.connected(address, session, abilities)) {
    if (pulls_.at(op).stage == Stage::kConnecting) ask(op, peers_.at(address));
  }
}

void Pulls::on_dial_failed(const std::string& address, const Error& why, bool lasting, Time now) {
  for (const OpId op : peers_.dial_failed(address, why, now)) {
    const Pull& pull = pulls_.at(op);
    if (lasting || !pull.waits()) fail(op, lasting ? why : timeout_of(pull), now);
  }
}

void Pulls::on_session_closed(SessionId session, const Error& why, Time now) {
  for (const OpId op : peers_.disconnected(session, now)) fail(op, why, now);
}

// A grant or a denial for a get that is gone has crossed that get's release.
void Pulls::on_grant(SessionId session, wire::Grant grant, Time now) {
  const OpId op = grant.request;
  const auto found = pulls_.find(op);
  if (found == pulls_.end() || found->second.session != session || found->second.stage != Stage::kAsking)
    return;
  Pull& pull = found->second;
  pull.grant = std::move(grant);
  if (!pull.waits()) timers_.set(op, now + max_lease_);
  const Outcome problem = attempt([&] {
    pull.grant.manifest.check();
    const std::uint64_t bytes = pull.request.into_pool ? pull.grant.manifest.placed_bytes() : 0;
    if (bytes == 0) return start(op);
    admission_.request(op, {Use::kReceived, bytes, pull.deadline, pull.request.tag});
    pull.stage = Stage::kAwaitingRoom;
  });
  if (problem) fail(op, *problem, now);
}

void Pulls::on_deny(SessionId session, const wire::Deny& deny, Time now) {
  const auto found = pulls_.find(deny.request);
  if (found != pulls_.end() && found->second.session == session) {
    fail(deny.request, Error(deny.code, printable(deny.reason)), now);
  }
}

void Pulls::on_room(OpId op) { start(op); }

void Pulls::on_ended(OpId op, const Outcome& outcome) {
  const auto found = pulls_.find(op);
  if (found != pulls_.end()) finish(op, found->second.outcome ? found->second.outcome : outcome);
}

void Pulls::tick(Time now) {
  while (const auto op = timers_.pop(now)) {
    Pull& pull = pulls_.at(*op);
    if (pull.stage != Stage::kStopping) {
      fail(*op, timeout_of(pull), now);
      continue;
    }
    pull.stage = Stage::kUnfenced;
    ++unfenced_;
    actions_.emplace_back(Finish{
        *op,
        make_error(Code::kUnfenced,
                   "a thread is stuck writing to the destination, which stays referenced; do not reuse it (",
                   pull.outcome ? pull.outcome->what() : "", ")")});
  }
  peers_.tick(now);
}

std::vector<OpId> Pulls::find(const Filter& filter) const {
  std::vector<OpId> found;
  for (const auto& [op, pull] : pulls_) {
    if (filter.matches(pull.request.tag)) found.push_back(op);
  }
  return found;
}

void Pulls::ask(OpId op, const Peers::Peer& peer) {
  Pull& pull = pulls_.at(op);
  pull.stage = Stage::kAsking;
  pull.session = peer.session;
  actions_.emplace_back(
      Send{pull.session, wire::Get{op, pull.request.tag.key, pull.waits(), peer.abilities}});
}

void Pulls::start(OpId op) {
  Pull& pull = pulls_.at(op);
  pull.stage = Stage::kCopying;
  actions_.emplace_back(StartPull{op, pull.session, std::move(pull.grant)});
}

// The release goes first, so that the source hears of it even if the caller exits on seeing the status.
void Pulls::finish(OpId op, const Outcome& outcome) {
  const Pull& pull = pulls_.at(op);
  if (pull.session != 0) actions_.emplace_back(Send{pull.session, wire::Release{op, !outcome}});
  if (pull.stage == Stage::kUnfenced) {
    --unfenced_;
  } else {
    actions_.emplace_back(Finish{op, outcome});
  }
  actions_.emplace_back(Forget{op});
  admission_.withdraw(op);
  timers_.clear(op);
  peers_.stop_using(pull.request.address, op);
  pulls_.erase(op);
}

Error Pulls::timeout_of(const Pull& pull) const {
  std::string why = "the copy did not finish";
  if (pull.stage == Stage::kConnecting) why = peers_.at(pull.request.address).problem;
  if (pull.stage == Stage::kAsking) why = "the peer was reached, but did not offer the key";
  return make_error(Code::kTimeout, "timed out after ", format_duration(pull.request.timeout), ": ", why);
}

}  // namespace towline::protocol
