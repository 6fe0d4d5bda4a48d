#include "protocol/deliveries.h"

#include "base/heap_reserve.h"
#include "base/safeguard.h"
#include "protocol/errors.h"
#include "protocol/pulls.h"
#include "protocol/relays.h"
#include "protocol/takes.h"
#include "protocol/watches.h"

namespace towline::protocol::deliveries {
namespace {

// Each step of a delivery looks at all its senders.
constexpr std::size_t kMaxSenders = 4096;

// Whether it takes a checksum to tell that two such items have the same bytes.
bool needs_checksum(const Delivery& delivery) {
  return delivery.content.empty() && delivery.manifest->payload_bytes() > 0 &&
         !TOWLINE_WITHOUT(comparing_repeats);
}

template <class Difference>
Error key_in_use(const Difference& difference) {
  return make_error(Code::kInvalidArgument, Reason::kKeyInUse,
                    "the key names another delivery that has not been taken: ", difference,
                    hint("use a new key, or push again once that one is taken"));
}

// Throws unless the two agree in all but perhaps their bytes.
void check_repeat(const wire::Announce& announce, const Delivery& delivery) {
  const Manifest& manifest = *announce.manifest;
  const Manifest& earlier = *delivery.manifest;
  if (announce.content != delivery.content) throw key_in_use(cat("its content is ", quote(delivery.content)));
  if (const Outcome conflict = attempt([&] { manifest.match(earlier, "the earlier item"); }))
    throw key_in_use(*conflict);
  if (manifest.metadata != earlier.metadata) throw key_in_use("the plain values differ");
  if (delivery.content.empty() && (manifest.tensors != earlier.tensors || manifest.ties != earlier.ties)) {
    throw key_in_use("the tensors differ in their order or in which are tied");
  }
}

void tell(State& state, const Sender& sender, wire::Step step, const Outcome& why = std::nullopt) {
  state.send(sender.name.session,
             wire::Progress{sender.name.request, sender.push, step, why, relays::name_of(state, sender)});
}

Sender* sender_of(const State& state, const Session& session, wire::RequestId request) {
  const auto found = session.senders.find(request);
  return found == session.senders.end() ? nullptr : state.deliveries.senders.find(found->second);
}

void erase(State& state, Sender& sender, const Error& why) {
  for (const OpId id : {sender.pull, sender.comparison}) {
    if (Operation* op = state.ops.find(id)) pulls::fail(state, *op, why);
  }
  state.timers.clear(sender);
  if (sender.delivery != nullptr) --sender.delivery->sender_count;
  state.peers.session(sender.name.session)->senders.erase(sender.name.request);
  state.deliveries.senders.take(sender.id);
}

// Takes a sender away, and with the last one a delivery that no sender has counted as delivered.
void drop(State& state, Sender& sender, Trigger trigger, const Outcome& why) {
  Delivery* delivery = sender.delivery;
  erase(state, sender, why.value_or(Error(Code::kCancelled, "the sender withdrew")));
  if (delivery == nullptr || !delivery->senders.empty()) return;
  if (!delivery->is_confirmed) return end(state, *delivery, trigger, why);
  // A store takes each delivery of content itself, which leaves that in the cache.
  if (state.is_store && !delivery->content.empty() && delivery->returned_turn == 0)
    end(state, *delivery, Trigger::kTake, std::nullopt);
}

void refuse(State& state, Sender& sender, const Error& why) {
  tell(state, sender, wire::Step::kFailed, why);
  drop(state, sender, Trigger::kFail, why);
}

// Lets the sender's delivery outlast it, if that is ready.
void confirm(const Sender& sender) {
  if (sender.delivery != nullptr && sender.delivery->state == DeliveryState::kReady && sender.agrees)
    sender.delivery->is_confirmed = true;
}

void leave_item(State& state, Delivery& delivery) {
  delivery.by_item.unlink();
  if (delivery.item != nullptr) state.items.let_go(*std::exchange(delivery.item, nullptr));
}

// Lets the delivery land in the `out` of a take that waits for it, which needs no room in the pool.
bool divert(State& state, Delivery& delivery) {
  const Operation* take = takes::first(state, delivery);
  if (take == nullptr || take->item == nullptr) return false;
  leave_item(state, delivery);
  state.timers.clear(delivery);
  delivery.take = take->id;
  return true;
}

// Finds it a take's `out` or an item, or throws. Content goes to the pool if it can, where it serves later
// requests too. One that is too large for the pool waits a while if its reader is between two polls.
void place(State& state, Delivery& delivery) {
  if (delivery.content.empty() && divert(state, delivery)) return;
  const Outcome problem = attempt(
      [&] { delivery.item = &state.items.acquire(delivery.content, delivery.manifest, delivery.tag.key); });
  if (!problem) return delivery.item->deliveries.push_back(delivery.by_item);
  if (problem->code() != Code::kPoolFull) throw Error(*problem);
  if (divert(state, delivery)) return;
  // If this turn has not got through the takes, a later one may find one that suits.
  const Time* polled = state.budget == 0 && !state.deliveries.line(delivery.tag.key)->takes.empty()
                           ? &state.now
                           : state.deliveries.polls.find(delivery.tag.key, state.now);
  if (polled == nullptr || state.now - *polled >= state.peer_timeout ||
      TOWLINE_WITHOUT(waiting_between_polls))
    throw Error(*problem);
  delivery.too_large = problem;
  state.timers.set(delivery, *polled + state.peer_timeout);
}

// The delivery that an announcement starts or repeats.
Delivery& admit(State& state, wire::Announce& announce) {
  const Tag tag{std::move(announce.key), std::move(announce.group)};
  const DeliveryTable::Line* line = state.deliveries.line(tag.key);
  Delivery* earlier = line == nullptr ? nullptr : line->deliveries.back();
  if (state.deliveries.is_forbidden(tag, state.now)) {
    if (earlier == nullptr) {
      state.deliveries.endings.put(tag.key, {DeliveryState::kCancelled, cancelled_earlier()}, state.now);
      takes::fail_all(state, tag.key, cancelled_earlier());
    }
    throw cancelled_earlier();
  }
  if (earlier != nullptr) {
    if (earlier->sender_count >= kMaxSenders) {
      fail(Code::kUnavailable, Reason::kLimit, "the peer takes at most ", kMaxSenders,
           " pushes of one key at once");
    }
    check_repeat(announce, *earlier);
    if (earlier->state == DeliveryState::kReady && !needs_checksum(*earlier))
      state.timers.set(*earlier, state.now + state.delivery_ttl);
    return *earlier;
  }
  auto made = std::make_unique<Delivery>();
  made->tag = tag;
  made->content = std::move(announce.content);
  made->manifest = std::move(announce.manifest);
  Delivery& delivery = state.deliveries.add(std::move(made));
  state.deliveries.endings.erase(tag.key);
  if (const Outcome problem = attempt([&] { place(state, delivery); })) {
    end(state, delivery, Trigger::kFail, problem);
    throw Error(*problem);
  }
  return delivery;
}

void become_ready(State& state, Delivery& delivery) {
  apply(delivery.state, Trigger::kFull);
  state.timers.set(delivery, state.now + state.delivery_ttl);
  watches::publish(state, event_of(Event::Kind::kReady, delivery));
}

void read_from(State& state, Operation& op, const Sender& sender, Time deadline) {
  op.pull.sender = sender.id;
  op.pull.push = sender.push;
  if (op.verb == Verb::kCompare || !relays::attach(state, op, sender, deadline))
    pulls::fetch(state, op, sender.name.session, deadline);
}

void start_copy(State& state, Delivery& delivery, Sender& leader) {
  if (delivery.take != 0) {
    Operation* take = state.ops.find(delivery.take);
    if (take == nullptr || take->role != Role::kTake) return;
    // One that has been too short for this copy before would only start it over and over.
    const Time deadline = delivery.was_displaced ? takes::stretched(state, *take) : take->deadline();
    takes::assign(state, *take, delivery);
    take->pull.delivery = delivery.id;
    leader.pull = take->id;
    return read_from(state, *take, leader, deadline);
  }
  Item& item = *delivery.item;
  if (item.is_full) return become_ready(state, delivery);
  if (item.fill != 0) return;
  Operation& fill = state.begin(Verb::kFill);
  fill.item = &state.items.hold(item);
  fill.timeout = kLongestPush;
  item.fill = leader.pull = fill.id;
  read_from(state, fill, leader, fill.deadline());
}

void report(State& state, const Delivery& delivery) {
  for (Sender& sender : delivery.senders) {
    wire::Step step =
        delivery.state == DeliveryState::kWaiting ? wire::Step::kWaiting : wire::Step::kReserved;
    if (delivery.state == DeliveryState::kReady) {
      // Not even room is promised before the comparison, so that other bytes reach none of the other ranks.
      if (!sender.agrees) continue;
      step = sender.was_copied ? wire::Step::kCopied : wire::Step::kShared;
    }
    // A sender that came committed is not waiting to hear of room.
    if (sender.step == step || (!sender.step && sender.is_committed && step == wire::Step::kReserved))
      continue;
    sender.step = step;
    Outcome shortage;
    if (step == wire::Step::kWaiting)
      shortage = delivery.item != nullptr ? state.items.shortage(*delivery.item) : delivery.too_large;
    tell(state, sender, step, shortage);
  }
}

// Asks for the checksum of each sender whose bytes are not known to be those of the delivery, and copies
// nothing. A comparison goes on if the delivery is taken meanwhile.
void compare_senders(State& state, const Delivery& delivery, std::uint64_t checksum) {
  for (Sender& sender : delivery.senders) {
    if (sender.agrees || sender.comparison != 0) continue;
    Operation& op = state.begin(Verb::kCompare);
    sender.comparison = op.id;
    op.pull.sender = sender.id;
    op.pull.earlier_checksum = checksum;
    if (checksum == 0 && delivery.item == nullptr) {
      state.finish(op, Error(Code::kUnavailable,
                             "the key's delivery was taken before this push could be compared with it"));
      continue;
    }
    if (checksum == 0) op.item = &state.items.hold(*delivery.item);
    read_from(state, op, sender, state.now + state.max_lease);
  }
}

void on_compared(State& state, Sender& sender, const Outcome& outcome) {
  sender.comparison = 0;
  if (outcome) return refuse(state, sender, is_corrupt(outcome) ? key_in_use("the bytes differ") : *outcome);
  sender.agrees = true;
  if (sender.delivery == nullptr) return tell(state, sender, wire::Step::kShared);
  state.timers.set(*sender.delivery, state.now + state.delivery_ttl);
  state.deliveries.mark(*sender.delivery);
}

// If the take has given up, or its `out` is to blame, the sender stays.
void on_landed(State& state, const Operation& take, Sender* leader) {
  Delivery* delivery = state.deliveries.find(take.pull.delivery);
  if (delivery == nullptr || delivery->take != take.id) return;
  if (const Outcome& why = take.outcome) {
    const Code code = why->code();
    const bool has_given_up = code == Code::kCancelled || code == Code::kTimeout;
    if (has_given_up) state.deliveries.polls.put(take.tag.key, state.now, state.now);
    if (leader != nullptr && !has_given_up && code != Code::kInvalidArgument) refuse(state, *leader, *why);
    if (Delivery* left = state.deliveries.find(take.pull.delivery)) displace(state, *left, *why);
    return;
  }
  become_ready(state, *delivery);
  report(state, *delivery);
  compare_senders(state, *delivery, take.pull.checksum);
  end(state, *delivery, Trigger::kTake, std::nullopt);
}

void on_filled(State& state, const Operation& fill, Sender* leader) {
  Item& item = *fill.item;
  item.fill = 0;
  item.is_full = !fill.outcome;
  // Senders of one content may order its tensors differently, and a checksum depends on the order.
  if (item.is_full && fill.pull.manifest->tensors == item.manifest->tensors)
    item.checksum = fill.pull.checksum;
  for (Delivery& delivery : item.deliveries) state.deliveries.mark(delivery);
  if (fill.outcome && leader != nullptr) refuse(state, *leader, *fill.outcome);
}

void settle_sender(State& state, const Session& session, Sender& sender, const wire::Settle& settle) {
  if (settle.verdict == wire::Verdict::kRetrying) return drop(state, sender, Trigger::kRetract, std::nullopt);
  if (settle.verdict == wire::Verdict::kDelivered) confirm(sender);
  drop(state, sender, Trigger::kFail,
       make_error(Code::kCancelled, Reason::kByPeer, AtPeer{session.address},
                  "the sender gave up: ", printable(settle.reason)));
}

}  // namespace

void on_announce(State& state, Session& session, wire::Announce& announce) {
  const std::size_t longest = std::max({announce.key.size(), announce.group.size(), announce.content.size()});
  if (session.senders.contains(announce.request) || session.relays.contains(announce.request) ||
      announce.key.empty() || announce.push == 0 || !announce.manifest || longest > wire::kMaxKeyBytes) {
    malformed("an announcement is malformed");
  }
  Delivery* delivery = nullptr;
  const Outcome problem = attempt([&] {
    if (state.is_closing) fail(Code::kUnavailable, Reason::kNodeClosed, "the node is closing");
    check_request_limit(std::max(session.senders.size(), session.relays.size()), "pushes");
    check_heap_reserve();
    announce.manifest->check();
    delivery = &admit(state, announce);
  });
  if (problem)
    return state.send(session.id,
                      wire::Progress{announce.request, announce.push, wire::Step::kFailed, problem});
  Sender& sender = state.deliveries.senders.add(std::make_unique<Sender>());
  session.senders.emplace(announce.request, sender.id);
  sender.name = {session.id, announce.request};
  sender.push = announce.push;
  sender.delivery = delivery;
  sender.is_committed = announce.committed;
  sender.agrees = !needs_checksum(*delivery);
  delivery->senders.push_back(sender.link);
  ++delivery->sender_count;
  const Duration timeout = std::min<Duration>(std::chrono::milliseconds(announce.timeout_ms), kLongestPush);
  state.timers.set(sender, state.now + timeout + kSenderGrace);
  state.deliveries.mark(*delivery);
}

void on_commit(State& state, Session& session, wire::Commit& commit) {
  Sender* sender = sender_of(state, session, commit.request);
  relays::on_commit(state, session, sender, commit);
  if (sender == nullptr || sender->delivery == nullptr) return;
  sender->is_committed = true;
  state.deliveries.mark(*sender->delivery);
}

void on_settle(State& state, Session& session, const wire::Settle& settle) {
  if (Sender* sender = sender_of(state, session, settle.request))
    settle_sender(state, session, *sender, settle);
  if (const auto relay = session.relays.find(settle.request); relay != session.relays.end())
    relays::end(state, *state.deliveries.relays.find(relay->second));
}

void on_sender_lost(State& state, Sender& sender, const Error& why) {
  confirm(sender);
  drop(state, sender, Trigger::kFail, why);
}

void on_timer(State& state, Sender& sender) {
  confirm(sender);
  refuse(state, sender, Error(Code::kTimeout, "the push outlasted its deadline"));
}

void advance(State& state, Delivery& delivery) {
  constexpr std::size_t kSendersInAStep = 32;
  state.spend(delivery.sender_count / kSendersInAStep);
  if (delivery.take != 0 || (delivery.item != nullptr && !delivery.item->awaits_room()) ||
      divert(state, delivery)) {
    apply(delivery.state, Trigger::kRoom);
  }
  for (const Sender& sender : delivery.senders) relays::share(state, sender);
  for (Sender& sender : delivery.senders) {
    if (!sender.is_committed) continue;
    apply(delivery.state, Trigger::kCommit);
    if (delivery.state == DeliveryState::kFilling) start_copy(state, delivery, sender);
    break;
  }
  if (delivery.content.empty() && delivery.senders.front() != delivery.senders.back()) {
    for (const Sender& sender : delivery.senders) {
      if (Operation* pull = state.ops.find(sender.pull)) pull->pull.wants_sum = true;
    }
  }
  report(state, delivery);
  if (const Operation* take = state.deliveries.line(delivery.tag.key)->takes.front();
      take != nullptr && delivery.state != DeliveryState::kReady) {
    take->enter(delivery.state == DeliveryState::kWaiting   ? Activity::kWaitForRoom
                : delivery.state == DeliveryState::kFilling ? Activity::kCopy
                                                            : Activity::kWaitForPeer,
                state.now);
  }
  if (delivery.state != DeliveryState::kReady) return;
  compare_senders(state, delivery, delivery.item->checksum);
  Operation* take = takes::first(state, delivery);
  if (take == nullptr) return;
  const Time deadline = takes::stretched(state, *take);
  takes::assign(state, *take, delivery);
  pulls::hand(state, *take, *delivery.item, delivery.manifest->metadata, deadline);
  end(state, delivery, Trigger::kTake, std::nullopt);
}

void on_pull_ended(State& state, const Operation& op) {
  Sender* sender = state.deliveries.senders.find(op.pull.sender);
  if (op.verb == Verb::kCompare) return sender != nullptr ? on_compared(state, *sender, op.outcome) : void();
  if (sender != nullptr) {
    sender->pull = 0;
    sender->was_copied = !op.outcome;
    sender->agrees = sender->agrees || !op.outcome;
  }
  op.verb == Verb::kFill ? on_filled(state, op, sender) : on_landed(state, op, sender);
}

void displace(State& state, Delivery& delivery, const Error& why) {
  delivery.take = 0;
  delivery.was_displaced = true;
  apply(delivery.state, Trigger::kDisplace);
  state.deliveries.mark(delivery);
  if (state.is_closing || attempt([&] { place(state, delivery); })) {
    end(state, delivery, Trigger::kFail,
        make_error(Code::kCancelled, Reason::kByPeer, "the take that it was to land in ended: ", why));
  }
}

void give_back(State& state, const Operation& take, Item& item) {
  auto made = std::make_unique<Delivery>();
  made->tag = {take.tag.key, take.pull.group};
  if (state.deliveries.is_forbidden(made->tag, state.now)) return state.items.let_go(item);
  made->content = take.content;
  made->manifest =
      std::make_shared<Manifest>(Manifest{item.manifest->tensors, take.result.metadata, item.manifest->ties});
  made->item = &item;
  made->state = DeliveryState::kFilling;
  made->is_confirmed = true;
  made->returned_turn = take.turn;
  Delivery& delivery = state.deliveries.add(std::move(made));
  become_ready(state, delivery);
  state.deliveries.mark(delivery);
}

void on_timer(State& state, Delivery& delivery) {
  if (delivery.state != DeliveryState::kReady)
    return end(state, delivery, Trigger::kFail, Outcome(delivery.too_large));
  end(state, delivery, Trigger::kExpire,
      make_error(Code::kExpired, Reason::kTtlPassed, "nobody took the delivery within ",
                 format_duration(state.delivery_ttl), " (delivery_ttl)"));
}

void end(State& state, Delivery& delivery, Trigger trigger, const Outcome& why) {
  if (!apply(delivery.state, trigger)) return;
  if (trigger == Trigger::kFail) ++state.pushes_failed;
  const std::unique_ptr<Delivery> ended = state.deliveries.take(delivery);
  while (Sender* sender = delivery.senders.front()) {
    sender->link.unlink();
    sender->delivery = nullptr;
    if (why) tell(state, *sender, wire::Step::kFailed, why);
    if (why || sender->comparison == 0)
      erase(state, *sender, why.value_or(Error(Code::kCancelled, "the delivery has ended")));
  }
  leave_item(state, delivery);
  state.timers.clear(delivery);
  state.deliveries.mark(delivery.tag.key);
  if (delivery.state != DeliveryState::kUnknown)
    state.deliveries.endings.put(delivery.tag.key, {delivery.state, why}, state.now);
  if (!why) return;
  watches::publish(state, event_of(Event::Kind::kFailed, delivery, why));
  if (state.deliveries.state(delivery.tag.key, state.now) != DeliveryState::kReady &&
      delivery.returned_turn == 0)
    takes::fail_all(state, delivery.tag.key, *why);
}

}  // namespace towline::protocol::deliveries
