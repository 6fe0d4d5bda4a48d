#include "protocol/deliveries.h"

#include <algorithm>

#include "base/safeguard.h"

namespace towline::protocol {
namespace {

// A sender ends its own announcement at its deadline. This much later, it counts as wedged.
constexpr Duration kSenderGrace = std::chrono::seconds(1);

std::string tombstone(const std::string& key, const std::string& group) {
  return std::to_string(key.size()) + ':' + key + group;
}

Error cancelled_earlier() { return {Code::kCancelled, "the delivery has been cancelled"}; }

// Throws unless the two agree in all but perhaps their bytes.
void check_repeat(const wire::Announce& announce, const std::string& content, const Manifest& earlier) {
  const Manifest& manifest = announce.manifest;
  if (announce.content != content) throw key_in_use(cat("its content is ", quote(content)));
  if (const Outcome conflict = attempt([&] { manifest.match(earlier, "the earlier item"); })) {
    throw key_in_use(conflict->what());
  }
  if (manifest.metadata != earlier.metadata) throw key_in_use("the plain values differ");
  if (content.empty() && (manifest.tensors != earlier.tensors || manifest.ties != earlier.ties)) {
    throw key_in_use("the tensors differ in their order or in which are tied");
  }
}

Error not_taken_within(Duration ttl) {
  return make_error(Code::kExpired, "nobody took the delivery within ", format_duration(ttl),
                    " (delivery_ttl)");
}

}  // namespace

void Deliveries::on_announce(SessionId session, wire::Abilities abilities, wire::Announce announce) {
  const RemoteRequestId claim{session, announce.request};
  const std::size_t longest = std::max({announce.key.size(), announce.group.size(), announce.content.size()});
  if (senders_.contains(claim) || repeats_.contains(claim) || announce.key.empty() || announce.push == 0 ||
      longest > wire::kMaxKeyBytes) {
    fail(Code::kRefused, "an announcement is malformed");
  }
  bool has_joined = false;
  const Outcome problem = attempt([&] {
    if (closing_) fail(Code::kUnavailable, "the node is closing");
    if (senders_of_[session] >= kMaxRequestsPerSession) {
      fail(Code::kUnavailable, "the peer takes at most ", kMaxRequestsPerSession,
           " pushes at once from one node");
    }
    announce.manifest.check();
    has_joined = admit(claim, abilities, announce);
  });
  if (problem) return refuse(claim, *problem);
  if (!has_joined) return;
  ++senders_of_[session];
  Delivery& delivery = deliveries_.at(announce.key);
  senders_.emplace(claim, Sender{.key = announce.key,
                                 .push = announce.push,
                                 .abilities = abilities,
                                 .committed = announce.committed,
                                 .turn = next_turn_++,
                                 .agrees = !needs_checksum(delivery.content, *delivery.manifest)});
  const Duration timeout = std::min<Duration>(std::chrono::milliseconds(announce.timeout_ms), kLongestPush);
  sender_timers_.set(claim, context_.now + timeout + kSenderGrace);
  delivery.senders.insert(claim);
  marked_.push_back(announce.key);
}

// False if the announcement repeats a delivery that was given back, and so joins none.
bool Deliveries::admit(RemoteRequestId claim, wire::Abilities abilities, wire::Announce& announce) {
  const std::string& key = announce.key;
  if (is_cancelled(key, announce.group)) {
    if (!deliveries_.contains(key)) {
      endings_.put(key, {DeliveryState::kCancelled, cancelled_earlier()}, context_.now);
      takes_.fail_all(key, cancelled_earlier());
    }
    throw cancelled_earlier();
  }
  if (const auto found = deliveries_.find(key); found != deliveries_.end()) {
    const Delivery& earlier = found->second;
    check_repeat(announce, earlier.content, *earlier.manifest);
    if (earlier.state == DeliveryState::kReady && !needs_checksum(earlier.content, *earlier.manifest)) {
      expiries_.set(key, context_.now + ttl_);
    }
    return true;
  }
  if (const Returns::Item* returned = returns_.first(key)) {
    const Receipt& earlier = *returned->receipt;
    check_repeat(announce, earlier.content, *earlier.manifest);
    needs_checksum(earlier.content, *earlier.manifest)
        ? repeats_.compare(claim, announce.push, abilities, {.returned = returned->op})
        : on_compared(claim, std::nullopt);
    return false;
  }

  const auto manifest = std::make_shared<Manifest>(std::move(announce.manifest));
  Delivery& delivery =
      deliveries_.emplace(key, Delivery{announce.group, announce.content, manifest}).first->second;
  if (!delivery.group.empty()) by_group_[delivery.group].insert(key);
  endings_.erase(key);
  if (const Outcome problem = attempt([&] { place(key, delivery); })) {
    end(key, Trigger::kFail, problem);
    throw Error(*problem);
  }
  return true;
}

// Finds it a take's `out` or a parcel, or throws. Content goes to the pool if it can, where it serves later
// requests too.
void Deliveries::place(const std::string& key, Delivery& delivery) {
  if (delivery.content.empty() && divert(key, delivery)) return;
  const Outcome problem =
      attempt([&] { delivery.parcel = shelf_.acquire(delivery.content, delivery.manifest, key); });
  if (!problem) {
    if (!shelf_.at(delivery.parcel).is_full) fillings_[delivery.parcel].keys.insert(key);
  } else if (problem->code() != Code::kPoolFull || !divert(key, delivery)) {
    throw Error(*problem);
  }
}

// Starts a delivery anew whose take has ended. Its senders still have the bytes.
void Deliveries::displace(const std::string& key, const Error& why) {
  Delivery& delivery = deliveries_.at(key);
  delivery.take = 0;
  apply(delivery.state, Trigger::kDisplace);
  marked_.push_back(key);
  if (closing_ || attempt([&] { place(key, delivery); })) {
    end(key, Trigger::kFail,
        make_error(Code::kCancelled, "the take that it was to land in ended: ", why.what()));
  }
}

bool Deliveries::is_cancelled(const std::string& key, const std::string& group) const {
  const auto has = [this](const std::string& name) {
    return tombstones_.find(name, context_.now) != nullptr;
  };
  return has(tombstone(key, "")) ||
         (!group.empty() && (has(tombstone("", group)) || has(tombstone(key, group))));
}

void Deliveries::on_commit(RemoteRequestId claim) {
  if (const auto found = senders_.find(claim); found != senders_.end()) {
    found->second.committed = true;
    marked_.push_back(found->second.key);
  }
}

void Deliveries::on_settle(RemoteRequestId claim, wire::Verdict verdict, const std::string& reason) {
  if (!senders_.contains(claim)) return repeats_.stop(claim);
  if (verdict == wire::Verdict::kDelivered) confirm(claim);
  if (verdict == wire::Verdict::kRetrying) return drop(claim, Trigger::kRetract, std::nullopt);
  drop(claim, Trigger::kFail, make_error(Code::kCancelled, "the sender gave up: ", printable(reason)));
}

// What a sender had delivered before it was lost stays.
void Deliveries::on_session_closed(SessionId session, const Error& why) {
  for (auto at = senders_.lower_bound({session, 0}); at != senders_.end() && at->first.session == session;
       at = senders_.lower_bound({session, 0})) {
    confirm(at->first);
    drop(at->first, Trigger::kFail, why);
  }
  senders_of_.erase(session);
  repeats_.stop_all(session);
}

void Deliveries::take(OpId op, Takes::Take take) {
  const std::string key = take.key;
  const DeliveryState now = state(key);
  if (now == DeliveryState::kCancelled && is_cancelled(key, "")) {
    return context_.finish(op, cancelled_earlier());
  }
  // One take hears how the delivery that it missed has ended. The next waits for a new one.
  const Ending* ending = endings_.find(key, context_.now);
  if (ending != nullptr && ending->why &&
      (now == DeliveryState::kExpired || now == DeliveryState::kCancelled)) {
    context_.finish(op, ending->why);
    return endings_.put(key, {now, std::nullopt}, context_.now);
  }
  if (take.deadline <= context_.now && now != DeliveryState::kReady) {
    return context_.finish(
        op, make_error(Code::kNotFound, "no delivery is ready (its state is ", name(now), ")"));
  }
  takes_.add(op, std::move(take));
  marked_.push_back(key);
}

void Deliveries::fail_take(OpId op, const Error& why) {
  const std::string key = takes_.at(op).key;
  takes_.fail(op, why);
  const auto found = deliveries_.find(key);
  if (found != deliveries_.end() && found->second.take == op) displace(key, why);
}

void Deliveries::give_back(Returns::Item item) {
  const Receipt& receipt = *item.receipt;
  if (closing_ || is_cancelled(receipt.tag.key, receipt.tag.group))
    return context_.finish(item.op, std::nullopt);
  watches_.publish({Event::Kind::kReady, "", receipt.tag.key, receipt.tag.group, receipt.content});
  marked_.push_back(receipt.tag.key);
  returns_.add(std::move(item));
}

void Deliveries::end_returned(const Receipt& receipt, DeliveryState state, const Error& why) {
  const std::string& key = receipt.tag.key;
  if (!deliveries_.contains(key)) endings_.put(key, {state, why}, context_.now);
  watches_.publish({Event::Kind::kFailed, "", key, receipt.tag.group, receipt.content, why});
}

std::size_t Deliveries::cancel(const Filter& filter, const Error& why) {
  if (!TOWLINE_WITHOUT(tombstones))
    tombstones_.put(tombstone(filter.key.value_or(""), filter.group.value_or("")), true, context_.now);
  std::set<std::string> candidates;
  if (filter.key) {
    candidates.insert(*filter.key);
  } else if (const auto group = by_group_.find(filter.group.value_or("")); group != by_group_.end()) {
    candidates = group->second;
  }
  std::size_t count = 0;
  for (const std::string& key : candidates) {
    const auto found = deliveries_.find(key);
    if (found == deliveries_.end() || !filter.matches({key, found->second.group})) continue;
    end(key, Trigger::kCancel, why);
    ++count;
  }
  for (const Returns::Item& item : returns_.drop(filter)) {
    end_returned(*item.receipt, DeliveryState::kCancelled, why);
    ++count;
  }
  return count;
}

void Deliveries::drain(const Error& why) {
  closing_ = true;
  for (const OpId op : takes_.all()) {
    if (takes_.contains(op)) fail_take(op, why);
  }
  for (const std::string& key : keys_of(deliveries_)) {
    if (deliveries_.at(key).state < DeliveryState::kReady && deliveries_.at(key).take == 0) {
      end(key, Trigger::kFail, Error(Code::kUnavailable, "the node is closing"));
    }
  }
}

void Deliveries::abort(const Error& why) {
  for (const std::string& key : keys_of(deliveries_)) end(key, Trigger::kFail, why);
  for (const Returns::Item& item : returns_.drop({}))
    end_returned(*item.receipt, DeliveryState::kFailed, why);
}

void Deliveries::tick() {
  while (const auto claim = sender_timers_.pop(context_.now)) {
    const Error why(Code::kTimeout, "the push outlasted its deadline");
    refuse(*claim, why);
    confirm(*claim);
    drop(*claim, Trigger::kFail, why);
  }
  while (const auto key = expiries_.pop(context_.now)) end(*key, Trigger::kExpire, not_taken_within(ttl_));
  while (const auto item = returns_.drop_expired()) {
    end_returned(*item->receipt, DeliveryState::kExpired, not_taken_within(ttl_));
  }
  while (const auto op = takes_.pop_late()) {
    const std::string& key = takes_.at(*op).key;
    const Ending* ending = endings_.find(key, context_.now);
    const std::string cause = ending != nullptr && ending->why ? cat(": ", ending->why->what()) : "";
    fail_take(*op, make_error(Code::kTimeout, "timed out: no delivery became ready (its state is ",
                              name(state(key)), cause, ")"));
  }
}

Time Deliveries::next_deadline() const {
  return std::min(
      {sender_timers_.next(), expiries_.next(), returns_.next_deadline(), takes_.next_deadline()});
}

DeliveryState Deliveries::state(const std::string& key) const {
  if (returns_.first(key) != nullptr) return DeliveryState::kReady;
  if (const auto found = deliveries_.find(key); found != deliveries_.end()) return found->second.state;
  if (is_cancelled(key, "")) return DeliveryState::kCancelled;
  const Ending* ending = endings_.find(key, context_.now);
  return ending != nullptr ? ending->state : DeliveryState::kUnknown;
}

std::vector<Event> Deliveries::ready() const {
  std::vector<Event> events;
  for (const auto& [op, receipt] : returns_.all()) {
    events.push_back({Event::Kind::kReady, "", receipt->tag.key, receipt->tag.group, receipt->content});
  }
  for (const auto& [key, delivery] : deliveries_) {
    if (delivery.state == DeliveryState::kReady) {
      events.push_back({Event::Kind::kReady, "", key, delivery.group, delivery.content});
    }
  }
  return events;
}

// Lets the sender's delivery outlast it, if that is ready.
void Deliveries::confirm(RemoteRequestId claim) {
  Delivery& delivery = deliveries_.at(senders_.at(claim).key);
  if (delivery.state == DeliveryState::kReady && senders_.at(claim).agrees) delivery.confirmed = true;
}

// Takes a sender away, and with the last one a delivery that no sender has counted as delivered.
void Deliveries::drop(RemoteRequestId claim, Trigger trigger, const Outcome& why) {
  const std::string key = senders_.at(claim).key;
  Delivery& delivery = deliveries_.at(key);
  repeats_.stop(claim);
  detach(claim, why.value_or(Error(Code::kCancelled, "the sender withdrew")));
  delivery.senders.erase(claim);
  if (!delivery.senders.empty()) return;
  if (!delivery.confirmed) return end(key, trigger, why);
  if (is_store_ && !delivery.content.empty()) end(key, Trigger::kTake, std::nullopt);
}

void Deliveries::detach(RemoteRequestId claim, const Error& why) {
  if (const OpId pull = senders_.extract(claim).mapped().pull; pull != 0) pulls_.fail(pull, why);
  sender_timers_.clear(claim);
  --senders_of_.at(claim.session);
}

void Deliveries::end(const std::string& key, Trigger trigger, const Outcome& why) {
  if (!apply(deliveries_.at(key).state, trigger)) return;
  auto ended = deliveries_.extract(key);
  Delivery& delivery = ended.mapped();
  for (const RemoteRequestId claim : delivery.senders) {
    if (why) {
      refuse(claim, *why);
      repeats_.stop(claim);
    }
    detach(claim, why.value_or(Error(Code::kCancelled, "the delivery has ended")));
  }
  leave_parcel(key, delivery);
  expiries_.clear(key);
  if (const auto group = by_group_.find(delivery.group); group != by_group_.end()) {
    group->second.erase(key);
    if (group->second.empty()) by_group_.erase(group);
  }
  if (delivery.state != DeliveryState::kUnknown) endings_.put(key, {delivery.state, why}, context_.now);
  if (!why) return;
  watches_.publish({Event::Kind::kFailed, "", key, delivery.group, delivery.content, why});
  takes_.fail_all(key, *why);
}

void Deliveries::leave_parcel(const std::string& key, Delivery& delivery) {
  const OpId parcel = std::exchange(delivery.parcel, 0);
  if (parcel == 0) return;
  if (const auto filling = fillings_.find(parcel); filling != fillings_.end()) {
    filling->second.keys.erase(key);
    if (filling->second.keys.empty() && filling->second.pull == 0) fillings_.erase(filling);
  }
  shelf_.let_go(parcel);
}

void Deliveries::refuse(RemoteRequestId claim, const Error& why) {
  context_.send(claim.session, wire::Progress{claim.request, wire::Step::kFailed, why.code(), why.what()});
}

}  // namespace towline::protocol
