#include "protocol/takes.h"

#include "protocol/deliveries.h"

namespace towline::protocol::takes {
namespace {

// The delivery that was to land in the take's `out`, or null.
Delivery* counting_on(const State& state, const Operation& take) {
  Delivery* latest = state.deliveries.line(take.tag.key)->deliveries.back();
  return latest != nullptr && latest->take == take.id ? latest : nullptr;
}

Outcome mismatch(const Operation& take, const Delivery& delivery) {
  if (!take.content.empty() && take.content != delivery.content) {
    return make_error(Code::kInvalidArgument, Reason::kMismatch, "the delivery has content ",
                      quote(delivery.content), ", not ", quote(take.content));
  }
  return take.item != nullptr ? attempt([&] { delivery.manifest->check_fit(*take.item->manifest); })
                              : std::nullopt;
}

template <class... Parts>
Error why_none(Code code, DeliveryState now, const Parts&... parts) {
  if (now == DeliveryState::kTaken)
    return make_error(code, Reason::kAlreadyRead, parts..., ", as an earlier take has had it");
  if (now == DeliveryState::kUnknown)
    return make_error(code, Reason::kNoDelivery, parts...,
                      hint("if the sender used put(), read the key with get()"));
  return make_error(code, now == DeliveryState::kExpired ? Reason::kTtlPassed : Reason::kNoDelivery,
                    parts...);
}

}  // namespace

void start(State& state, Operation& op) {
  DeliveryTable& table = state.deliveries;
  const std::string& key = op.tag.key;
  const DeliveryState now = table.state(key, state.now);
  if (now == DeliveryState::kCancelled && table.is_forbidden({key}, state.now))
    return state.finish(op, deliveries::cancelled_earlier());
  // One take hears how the delivery that it missed has ended. The next waits for a new one.
  const DeliveryTable::Ending* ending = table.endings.find(key, state.now);
  if (ending != nullptr && ending->why &&
      (now == DeliveryState::kExpired || now == DeliveryState::kCancelled)) {
    state.finish(op, ending->why);
    return table.endings.put(key, {now, std::nullopt}, state.now);
  }
  if (!op.waits() && now != DeliveryState::kReady) {
    return state.finish(
        op, why_none(Code::kNotFound, now, "no delivery is ready (its state is ", name(now), ")"));
  }
  table.add_take(op);
  state.ops.set_role(op, Role::kTake);
  state.timers.set(op, op.deadline());
  table.mark(key);
}

Operation* first(State& state, Delivery& delivery) {
  const DeliveryTable::Line& line = *state.deliveries.line(delivery.tag.key);
  while (line.deliveries.front() == &delivery && !line.takes.empty()) {
    const Outcome problem = mismatch(*line.takes.front(), delivery);
    if (!problem) return line.takes.front();
    fail(state, *line.takes.front(), *problem);
    if (state.spend()) continue;
    state.deliveries.mark(delivery);
    break;
  }
  return nullptr;
}

void assign(State& state, Operation& take, const Delivery& delivery) {
  Delivery* other = counting_on(state, take);
  state.deliveries.remove_take(take);
  take.content = delivery.content;
  take.pull.group = delivery.tag.group;
  if (delivery.returned_turn != 0) take.turn = delivery.returned_turn;
  if (other != nullptr && other != &delivery)
    deliveries::displace(state, *other, Error(Code::kCancelled, "it was given an earlier delivery"));
}

Time stretched(const State& state, const Operation& take) {
  return take.waits() ? std::max(take.deadline(), state.now + kFenceTimeout) : kNever;
}

void on_deadline(State& state, Operation& op) {
  const DeliveryTable::Ending* ending = state.deliveries.endings.find(op.tag.key, state.now);
  const std::string cause = ending != nullptr && ending->why ? cat(": ", ending->why->what()) : "";
  const DeliveryState now = state.deliveries.state(op.tag.key, state.now);
  fail(state, op,
       why_none(Code::kTimeout, now, "timed out: no delivery became ready (its state is ", name(now), cause,
                ")"));
}

void fail(State& state, Operation& op, const Error& why) {
  const bool has_given_up = why.code() == Code::kTimeout || why.reason() == Reason::kByCaller;
  if (has_given_up && op.item != nullptr) state.deliveries.polls.put(op.tag.key, state.now, state.now);
  Delivery* delivery = counting_on(state, op);
  state.deliveries.remove_take(op);
  state.finish(op, why);
  if (delivery != nullptr) deliveries::displace(state, *delivery, why);
}

// A later delivery of the key may have found a take before the sweep does.
void fail_all(State& state, const std::string& key, const Error& why) {
  const DeliveryTable::Line* line = state.deliveries.line(key);
  if (line == nullptr) return;
  std::vector<OpId> waiting;
  for (const Operation& take : line->takes) waiting.push_back(take.id);
  state.sweep(std::move(waiting), [&state, why](OpId id) {
    Operation* take = state.ops.find(id);
    if (take != nullptr && take->role == Role::kTake && counting_on(state, *take) == nullptr)
      fail(state, *take, why);
  });
}

}  // namespace towline::protocol::takes
