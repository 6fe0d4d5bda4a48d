#include "protocol/pulls.h"

#include "base/safeguard.h"

namespace towline::protocol {

void Pulls::get(OpId op, Request request) {
  peers_.use(add(op, std::move(request)).request.address, op);
  on_connected(op);
}

void Pulls::fetch(OpId op, Request request, SessionId session, wire::Abilities abilities) {
  add(op, std::move(request));
  ask(op, session, abilities);
}

void Pulls::adopt(OpId op, Duration timeout, OpId push) {
  const Duration allowed = timeout == Duration::zero() ? max_lease_ : std::min(timeout, max_lease_);
  add(op, {.timeout = allowed, .push = push}).stage = Stage::kCopying;
}

bool Pulls::adopt_unanswered(OpId op) {
  const auto found = pulls_.find(op);
  if (found == pulls_.end() || found->second.stage > Stage::kAsking) return false;
  Pull& pull = found->second;
  if (pull.session != 0) context_.send(std::exchange(pull.session, 0), wire::Release{op, false, false});
  peers_.stop_using(std::exchange(pull.request.address, {}), op);
  pull.stage = Stage::kCopying;
  return true;
}

Pulls::Pull& Pulls::add(OpId op, Request request) {
  const Time deadline = context_.now + request.timeout;
  Pull& pull = pulls_.emplace(op, Pull{std::move(request), deadline}).first->second;
  timers_.set(op, pull.waits() ? deadline : deadline + peer_timeout_);
  return pull;
}

void Pulls::want_sum(OpId op) {
  if (const auto found = pulls_.find(op); found != pulls_.end()) found->second.wants_sum = true;
}

bool Pulls::fail(OpId op, const Error& why) {
  const auto found = pulls_.find(op);
  if (found == pulls_.end() || found->second.stage >= Stage::kStopping) return false;
  Pull& pull = found->second;
  if (pull.stage != Stage::kCopying || TOWLINE_WITHOUT(waiting_for_copy)) {
    finish(op, why);
    return true;
  }
  pull.stage = Stage::kStopping;
  pull.outcome = why;
  timers_.set(op, context_.now + kFenceTimeout);
  context_.emit(StopPull{op});
  return true;
}

void Pulls::fail_waiting(const Error& why) {
  for (const OpId op : keys_of(pulls_)) {
    if (pulls_.at(op).stage < Stage::kCopying && pulls_.at(op).request.push == 0) fail(op, why);
  }
}

void Pulls::on_connected(OpId op) {
  const Pull& pull = pulls_.at(op);
  const Peers::Contact& contact = peers_.at(pull.request.address).contact;
  if (pull.stage == Stage::kConnecting && contact.session != 0) ask(op, contact.session, contact.abilities);
}

void Pulls::on_unreachable(OpId op, const Error& why, bool lasting) {
  const Pull& pull = pulls_.at(op);
  if (lasting || !pull.request.pieces.empty()) {
    fail(op, why);
  } else if (!pull.waits()) {
    fail(op, timeout_of(pull));
  }
}

// A grant or a denial for a get that is gone has crossed that get's release.
void Pulls::on_grant(SessionId session, wire::Grant grant) {
  const OpId op = grant.request;
  const auto found = pulls_.find(op);
  if (found == pulls_.end() || found->second.session != session || found->second.stage != Stage::kAsking) {
    return;
  }
  Pull& pull = found->second;
  pull.checksum = grant.checksum;
  pull.grant = std::move(grant);
  const Outcome problem = attempt([&] {
    pull.grant.manifest.check();
    if (verifies_ && pull.checksum == 0) {
      throw Error(Code::kRefused, "this node has checksum=True, but the peer gives no checksum");
    }
    const std::uint64_t bytes = pull.request.into_pool ? pull.grant.manifest.placed_bytes() : 0;
    if (bytes == 0) return start(op);
    admission_.request(op, {Use::kReceived, bytes, pull.request.tag.key});
    context_.room_deadlines.set(op, pull.deadline);
    pull.stage = Stage::kAwaitingRoom;
  });
  if (problem) fail(op, *problem);
}

void Pulls::on_deny(SessionId session, const wire::Deny& deny) {
  const auto found = pulls_.find(deny.request);
  if (found != pulls_.end() && found->second.session == session) {
    fail(deny.request, Error(deny.code, printable(deny.reason)));
  }
}

void Pulls::on_room(OpId op) { start(op); }

void Pulls::on_ended(OpId op, const Outcome& outcome) {
  const auto found = pulls_.find(op);
  if (found == pulls_.end()) return;
  const Pull& pull = found->second;
  if (!pull.outcome && !outcome && pull.wants_sum && pull.checksum == 0) return context_.emit(Sum{op});
  finish(op, pull.outcome ? pull.outcome : outcome);
}

void Pulls::on_summed(OpId op, const Outcome& outcome, std::uint64_t checksum) {
  const auto found = pulls_.find(op);
  if (found == pulls_.end()) return;
  Pull& pull = found->second;
  const bool differs = pull.request.compares_with && pull.checksum != checksum;
  pull.checksum = checksum;
  on_ended(op, !outcome && differs ? Error(Code::kCorrupt, "the bytes differ") : outcome);
}

void Pulls::tick() {
  while (const auto op = timers_.pop(context_.now)) {
    Pull& pull = pulls_.at(*op);
    if (pull.stage != Stage::kStopping) {
      fail(*op, timeout_of(pull));
      continue;
    }
    pull.stage = Stage::kUnfenced;
    ++unfenced_;
    context_.emit(Finish{
        *op,
        make_error(Code::kUnfenced,
                   "a thread is stuck writing to the destination, which stays referenced; do not reuse it (",
                   pull.outcome ? pull.outcome->what() : "", ")")});
  }
}

void Pulls::ask(OpId op, SessionId session, wire::Abilities abilities) {
  Pull& pull = pulls_.at(op);
  Request& request = pull.request;
  pull.stage = Stage::kAsking;
  pull.session = session;
  abilities.verify = verifies_ || request.compares_with;
  // A live source may hold its grant back for a checksum, or for its GPU.
  if (!pull.waits()) timers_.set(op, context_.now + max_lease_);
  if (!request.pieces.empty())
    return context_.send(session, wire::Read{op, abilities, std::move(request.pieces)});
  context_.send(session, wire::Get{op, request.tag.key, pull.waits() && request.push == 0, abilities,
                                   std::move(request.select), request.push});
}

void Pulls::start(OpId op) {
  Pull& pull = pulls_.at(op);
  pull.stage = Stage::kCopying;
  const auto earlier = pull.request.compares_with;
  if (!earlier) return context_.emit(StartPull{op, pull.session, std::move(pull.grant)});
  *earlier == 0 ? context_.emit(Sum{op}) : on_summed(op, std::nullopt, *earlier);
}

// The release goes first, so that the source hears of it even if the caller exits on seeing the status.
void Pulls::finish(OpId op, const Outcome& outcome) {
  const Pull& pull = pulls_.at(op);
  const bool has_read = !pull.request.compares_with;
  if (pull.session != 0) {
    context_.send(pull.session, wire::Release{op, has_read && !outcome, has_read && is_corrupt(outcome)});
  }
  if (pull.stage == Stage::kUnfenced) {
    --unfenced_;
  } else {
    context_.emit(Finish{op, outcome});
  }
  context_.emit(Forget{op});
  admission_.withdraw(op);
  timers_.clear(op);
  if (pull.request.push != 0) ended_.push_back({op, outcome, pull.checksum});
  if (!pull.request.address.empty()) peers_.stop_using(pull.request.address, op);
  pulls_.erase(op);
}

Error Pulls::timeout_of(const Pull& pull) const {
  std::string why = "the copy did not finish";
  if (pull.stage == Stage::kConnecting) why = peers_.at(pull.request.address).problem;
  if (pull.stage == Stage::kAsking) {
    why = pull.request.tag.key.empty() ? "the peer does not answer"
                                       : "the peer was reached, but did not offer the key";
    if (verifies_) why += ", or is still computing its checksum";
  }
  const bool has_begun = pull.stage != Stage::kConnecting && pull.stage != Stage::kAsking;
  return make_error(Code::kTimeout, has_begun ? Reason::kCopyUnfinished : Reason::kOther, "timed out after ",
                    format_duration(pull.request.timeout), ": ", why);
}

}  // namespace towline::protocol
