#include "protocol/cancels.h"

#include <map>

#include "protocol/errors.h"
#include "protocol/fanout.h"

namespace towline::protocol::cancels {
namespace {

struct Cancel final : Operation::Details {
  std::vector<std::string> addresses;
  Filter filter;
  Fanout fanout;
  std::map<SessionId, std::string> asked;
};

Cancel& cancel_of(const Operation& op) { return static_cast<Cancel&>(*op.details); }

void finish_if_answered(State& state, Operation& op) {
  if (cancel_of(op).asked.empty() && cancel_of(op).fanout.missing().empty()) finish(state, op, op.outcome);
}

}  // namespace

std::unique_ptr<Operation::Details> details(std::vector<std::string> addresses, Filter filter) {
  auto cancel = std::make_unique<Cancel>();
  cancel->addresses = std::move(addresses);
  cancel->filter = std::move(filter);
  return cancel;
}

void start(State& state, Operation& op) {
  state.ops.set_role(op, Role::kCancel);
  state.timers.set(op, op.waits() ? op.deadline() : state.now + state.peer_timeout);
  cancel_of(op).fanout.start(state, op.id, cancel_of(op).addresses);
  on_connected(state, op);
}

void on_connected(State& state, Operation& op) {
  Cancel& cancel = cancel_of(op);
  for (const Fanout::Rank& rank : cancel.fanout.advance(state)) {
    cancel.asked.emplace(rank.session, rank.address);
    state.send(rank.session,
               wire::Cancel{op.id, cancel.filter.key.value_or(""), cancel.filter.group.value_or("")});
  }
  finish_if_answered(state, op);
}

// The first failure is the one that is reported.
void on_lost(State& state, Operation& op, const std::string& address, const Error& why) {
  Cancel& cancel = cancel_of(op);
  const bool is_unanswered =
      std::erase_if(cancel.asked, [&](const auto& asked) { return asked.second == address; }) > 0 ||
      std::ranges::count(cancel.fanout.missing(), address, &Peer::address) > 0;
  if (is_unanswered && !op.outcome) op.outcome = of_peer("at", address, why);
  cancel.fanout.drop(address);
  finish_if_answered(state, op);
}

void on_ack(State& state, Operation& op, SessionId session, std::uint64_t count) {
  if (cancel_of(op).asked.erase(session) == 0) return;
  op.number += count;
  finish_if_answered(state, op);
}

void on_deadline(State& state, Operation& op) {
  const Cancel& cancel = cancel_of(op);
  const Peer& late = cancel.asked.empty() ? *cancel.fanout.missing().front()
                                          : *state.peers.find(cancel.asked.begin()->second);
  finish(state, op,
         make_error(Code::kTimeout, AtPeer{late.address}, "at ", late.address,
                    ": timed out: ", late.why_absent()));
}

void finish(State& state, Operation& op, const Outcome& outcome) {
  cancel_of(op).fanout.release();
  state.finish(op, outcome);
}

}  // namespace towline::protocol::cancels
