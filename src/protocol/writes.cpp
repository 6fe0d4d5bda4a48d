#include "protocol/writes.h"

#include "base/safeguard.h"
#include "protocol/errors.h"
#include "protocol/offers.h"
#include "protocol/prepared.h"
#include "protocol/sessions.h"

namespace towline::protocol::writes {
namespace {

void finish(State& state, Operation& op, const Outcome& outcome) {
  op.use.link.unlink();
  offers::withdraw(state, op, outcome);
}

// Only a grant can carry a checksum.
void send(State& state, Operation& op, Session& session) {
  const Layout* source = op.item != nullptr ? &op.item->layout : nullptr;
  const bool is_inline = source != nullptr && state.is_small(*source) && !op.awaits_streams &&
                         !state.verifies && state.outbox->has_room(session.id);
  const Outcome problem = attempt([&] {
    state.outbox->introduce(session.id);
    state.try_send(session.id, wire::Write{op.id,
                                           renew(state, session),
                                           prepared::pieces_for(state, session, op),
                                           op.remote.notes,
                                           {.source = is_inline ? source : nullptr}});
  });
  if (problem) {
    --session.wanted_writes;
    return finish(state, op, problem);
  }
  if (op.trace && is_inline) op.trace->route = "inline";
  if (next_renewal(session) < session.timer.when()) sessions::schedule(state, session);
}

}  // namespace

void start(State& state, Operation& op) {
  offers::open(state, op, Role::kWrite);
  state.timers.set(op, op.deadline());
  state.peers.use(op.use, op.address, op.id, state.now);
  on_connected(state, op);
}

void on_connected(State& state, Operation& op) {
  Session* session = op.use.peer->session;
  if (op.session != 0 || session == nullptr) return;
  if (const Outcome problem = sessions::check_incarnation(op, *session)) return finish(state, op, problem);
  op.session = session->id;
  ++session->wanted_writes;
  send(state, op, *session);
}

void on_written(State& state, Session& session, const wire::Written& written) {
  if (std::exchange(session.is_revoking, false)) sessions::schedule(state, session);
  Operation* op = state.ops.find_live(written.request, Role::kWrite);
  if (op == nullptr || op->session != session.id) return;
  if (op->stage == Stage::kRevoked) return finish(state, *op, op->outcome);
  // A stall at either end let the permit lapse. The write is still wanted, and may be repeated.
  if (written.why && written.why->code() == Code::kTimeout) return send(state, *op, session);
  --session.wanted_writes;
  op->number = written.oldest_region;
  if (!written.why && written.was_inline && op->item != nullptr)
    sessions::count_sent(state, session.id, op->item->layout.size());
  finish(state, *op, written.why);
}

void on_deadline(State& state, Operation& op) {
  if (op.stage == Stage::kRevoked) return finish(state, op, op.outcome);
  const Error why =
      op.session != 0 && op.item != nullptr
          ? make_error(Code::kTimeout, Reason::kCopyUnfinished, "the peer did not confirm the last byte")
          : op.use.peer->why_absent();
  fail(state, op, timed_out(op, why));
}

// The record of a session that has ended stays until all its writes have been failed.
void fail(State& state, Operation& op, const Error& why) {
  if (op.stage != Stage::kOpen) return;
  Session* session = state.peers.session(op.session);
  if (session != nullptr) --session->wanted_writes;
  if (session == nullptr || op.item == nullptr) return finish(state, op, why);
  op.stage = Stage::kRevoked;
  op.outcome = why;
  session->is_revoking = true;
  state.send(op.session, wire::Revoke{op.id});
  state.timers.set(op, TOWLINE_WITHOUT(waiting_for_lapse) ? state.now : session->lapses + kGrace);
}

Time next_renewal(const Session& session) {
  return session.wanted_writes > 0 && !session.is_revoking ? session.lapses - kPermit * 3 / 4 : kNever;
}

std::uint64_t renew(const State& state, Session& session) {
  session.lapses = state.now + kPermit;
  return TOWLINE_WITHOUT(targets_clock) ? to_wire(session.lapses) : session.clock.at_least(session.lapses);
}

}  // namespace towline::protocol::writes
