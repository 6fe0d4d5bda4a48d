#include "protocol/state.h"

#include "base/heap_reserve.h"
#include "base/safeguard.h"
#include "protocol/direct_reads.h"
#include "protocol/regions.h"
#include "protocol/sessions.h"
#include "protocol/watches.h"
#include "wire/frame.h"

namespace towline::protocol {

State::State(const Options& options, std::shared_ptr<Pool> pool)
    : peer_timeout(to_duration(options.peer_timeout, "peer_timeout")),
      max_lease(to_duration(options.max_lease, "max_lease")),
      delivery_ttl(to_duration(options.delivery_ttl, "delivery_ttl")),
      is_store(options.store),
      verifies(options.checksum),
      leases_regions(!options.checksum && !options.isolate &&
                     options.attach_limit >= direct_reads::kMostBytes),
      items(options, std::move(pool),
            {[this](const std::string& content) {
               watches::publish(*this, {.kind = Event::Kind::kEvicted, .content = content});
             },
             [this](OpId withdrawal) { regions::on_quiet(*this, withdrawal); }},
            now),
      peers(timers, [this](Id peer) { emit(Action::Kind::kDial, peer); }) {}

void State::queue(SessionId session, wire::Message&& message) {
  const Session* open = open_session(session);
  if (open == nullptr || (open->ending && !TOWLINE_WITHOUT(silence_after_a_lost_frame))) return;
  std::string& frames = outbox->outbox(session, !std::holds_alternative<wire::Release>(message));
  wire::encode(std::move(message), frames);
}

void State::try_send(SessionId session, wire::Message&& message) {
  const ReserveScope may_be_long(false);
  queue(session, std::move(message));
}

// The session ends once the state machine that sent has finished its step. No frame may follow meanwhile: a
// Permit behind a lost Revoke would let a write land that its caller has been told has failed.
void State::send(SessionId session, wire::Message&& message) {
  if (const Outcome problem = attempt([&] { queue(session, std::move(message)); })) {
    open_session(session)->ending = problem;
    sweeps_.push_back({{}, nullptr, [=, this] { sessions::close(*this, session, *problem, true); }});
  }
}

Operation& State::begin(Verb verb) {
  Operation& op = ops.add(std::make_unique<Operation>(verb));
  op.began = now;
  return op;
}

void State::fence(Operation& op, const Outcome& outcome) {
  op.stage = Stage::kFencing;
  op.outcome = outcome;
  timers.set(op, now + kFenceTimeout);
}

void State::finish(Operation& op, const Outcome& outcome) {
  emit(Action::Kind::kFinish, op.id);
  ops.set_role(op, Role::kNone);
  op.stage = Stage::kEnded;
  op.outcome = outcome;
  op.use.link.unlink();
  timers.clear(op);
}

void State::sweep(std::vector<Id> ids, std::function<void(Id)> visit, std::function<void()> then) {
  const bool is_first = sweeps_.empty();
  sweeps_.push_back({std::move(ids), std::move(visit), std::move(then)});
  // Earlier sweeps are left to the engine, as they must not run in the middle of the caller's step.
  while (is_first && continue_sweeps()) {
  }
}

bool State::continue_sweeps() {
  if (is_sweeping_ || sweeps_.empty() || !spend()) return false;
  is_sweeping_ = true;
  Sweep& first = sweeps_.front();
  const bool is_last = first.done == first.ids.size();
  attempt([&] {
    if (!is_last) first.visit(first.ids[first.done++]);
    if (is_last && first.then) first.then();
  });
  if (is_last) sweeps_.pop_front();
  is_sweeping_ = false;
  return true;
}

}  // namespace towline::protocol
