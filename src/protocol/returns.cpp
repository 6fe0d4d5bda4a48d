#include "protocol/returns.h"

#include "protocol/deliveries.h"
#include "protocol/follows.h"
#include "protocol/pulls.h"

namespace towline::protocol::returns {
namespace {

bool suits(const Operation& returned, const Operation& get) {
  const Session* session = get.use.peer->session;
  return returned.address == get.address && returned.content == get.content &&
         (session == nullptr || session->incarnation == returned.pull.incarnation) &&
         returned.pull.choice == get.pull.choice &&
         (get.item == nullptr || !attempt([&] { returned.item->manifest->check_fit(*get.item->manifest); }));
}

}  // namespace

void keep(State& state, const Operation& received, Item& item) {
  if (state.is_closing) return state.items.let_go(item);
  if (received.verb == Verb::kTake) return deliveries::give_back(state, received, item);
  if (received.verb == Verb::kNext) return follows::give_back(state, received, item);
  auto made = std::make_unique<Operation>(Verb::kReturned);
  made->tag = received.tag;
  made->turn = received.turn;
  Operation& op = state.ops.add(std::move(made));
  op.item = &item;
  op.address = received.address;
  op.content = received.content;
  op.pull.choice = received.pull.choice;
  op.pull.incarnation = received.pull.incarnation;
  op.result.metadata = received.result.metadata;
  state.ops.set_role(op, Role::kReturned);
  // An offer may be replaced, so its item is kept no longer than the get itself might have taken.
  state.timers.set(op, state.now + std::min(std::max(received.timeout, kFenceTimeout), state.delivery_ttl));
  List<Operation>& line = state.returned[op.tag.key];
  line.push_back(op.in_line);
  for (Operation& other : line) {
    if (other.turn <= op.turn) continue;
    List<Operation>::insert(op.in_line, other.in_line);
    break;
  }
  // A retry may have started before the task that it replaces got to give up.
  state.sweep(state.ops.find({.key = op.tag.key}), [&state](OpId id) {
    if (Operation* waiting = state.ops.find(id); waiting != nullptr && waiting->role == Role::kPull)
      serve(state, *waiting);
  });
}

bool serve(State& state, Operation& get) {
  if (state.returned.empty() || get.verb != Verb::kGet || get.stage > Stage::kAsking) return false;
  const List<Operation>* line = state.returned.find(get.tag.key);
  if (line == nullptr) return false;
  for (Operation& returned : *line) {
    if (!suits(returned, get)) continue;
    get.turn = returned.turn;
    get.pull.incarnation = returned.pull.incarnation;
    pulls::hand(state, get, *returned.item, std::move(returned.result.metadata),
                get.waits() ? get.deadline() : kNever);
    drop(state, returned);
    return true;
  }
  return false;
}

void drop(State& state, Operation& returned) {
  state.returned.remove(returned.tag.key, returned.in_line);
  state.finish(returned, std::nullopt);
}

}  // namespace towline::protocol::returns
