#include "protocol/writes.h"

#include <limits>

#include "base/safeguard.h"

namespace towline::protocol {

void Writes::write(OpId op, Request request) {
  timers_.set(op, context_.now + request.timeout);
  peers_.use(writes_.emplace(op, Write{std::move(request)}).first->second.request.address, op);
  offers_.put(op, {.tag = {}, .readers = std::numeric_limits<std::uint64_t>::max(), .is_push = true});
  on_connected(op);
}

bool Writes::fail(OpId op, const Error& why) {
  Write& write = writes_.at(op);
  if (write.failure) return false;
  if (write.session != 0) --targets_.at(write.session).wanted;
  if (write.session == 0 || write.request.pieces.empty()) {
    finish(op, why);
    return true;
  }
  write.failure = why;
  context_.send(write.session, wire::Revoke{op});
  timers_.set(op,
              TOWLINE_WITHOUT(waiting_for_lapse) ? context_.now : targets_.at(write.session).lapses + kGrace);
  return true;
}

void Writes::on_opened(SessionId session, std::uint64_t clock) {
  targets_.emplace(session, Target{{clock, context_.now}});
}

void Writes::on_heartbeat(SessionId session, std::uint64_t clock) {
  const auto found = targets_.find(session);
  if (found != targets_.end()) found->second.clock.learn(clock, context_.now);
}

// Follows `fail` for each of the session's writes.
void Writes::on_session_closed(SessionId session) {
  targets_.erase(session);
  renewals_.clear(session);
}

void Writes::on_connected(OpId op) {
  Write& write = writes_.at(op);
  const SessionId session = peers_.at(write.request.address).contact.session;
  if (write.session != 0 || session == 0) return;
  write.session = session;
  ++targets_.at(session).wanted;
  send(op);
}

void Writes::on_written(SessionId session, const wire::Written& written) {
  const OpId op = written.request;
  const auto found = writes_.find(op);
  if (found == writes_.end() || found->second.session != session) return;
  if (found->second.failure) return finish(op, found->second.failure);
  // A stall at either end let the permit lapse. The write is still wanted, and may be repeated.
  if (!written.landed && written.code == Code::kTimeout) return send(op);
  --targets_.at(session).wanted;
  context_.emit(Results{.op = op, .number = written.oldest_region});
  finish(op, written.landed ? std::nullopt : Outcome(Error(written.code, printable(written.reason))));
}

// A write that is due is revoked before the permit is renewed, or the renewal would keep it waiting.
void Writes::tick() {
  while (const auto op = timers_.pop(context_.now)) {
    const Write& write = writes_.at(*op);
    if (write.failure) {
      finish(*op, write.failure);
      continue;
    }
    const bool is_moving = write.session != 0 && !write.request.pieces.empty();
    const std::string why =
        is_moving ? "the peer did not confirm the last byte" : peers_.at(write.request.address).problem;
    fail(*op,
         make_error(Code::kTimeout, "timed out after ", format_duration(write.request.timeout), ": ", why));
  }
  while (const auto session = renewals_.pop(context_.now)) {
    if (targets_.at(*session).wanted > 0) context_.send(*session, wire::Permit{renew(*session)});
  }
}

void Writes::send(OpId op) {
  const Write& write = writes_.at(op);
  context_.emit(
      SendWrite{write.session, {op, renew(write.session), write.request.pieces, write.request.notes}});
}

std::uint64_t Writes::renew(SessionId session) {
  Target& target = targets_.at(session);
  target.lapses = context_.now + kPermit;
  renewals_.set(session, context_.now + kPermit / 4);
  return TOWLINE_WITHOUT(targets_clock) ? to_wire(target.lapses) : target.clock.at_least(target.lapses);
}

void Writes::finish(OpId op, const Outcome& outcome) {
  offers_.withdraw(op, outcome);
  timers_.clear(op);
  peers_.stop_using(writes_.at(op).request.address, op);
  writes_.erase(op);
}

}  // namespace towline::protocol
