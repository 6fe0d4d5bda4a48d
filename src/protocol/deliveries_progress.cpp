// How a delivery gets from its announcement to its taker.
#include <algorithm>

#include "protocol/deliveries.h"

namespace towline::protocol {

bool Deliveries::step(const std::function<Error(OpId)>& shortage) {
  if (marked_.empty()) return false;
  const std::string key = std::move(marked_.front());
  marked_.pop_front();
  hand_over_returned(key);
  const auto found = deliveries_.find(key);
  if (found == deliveries_.end()) return true;
  Delivery& delivery = found->second;

  if (delivery.take != 0 || shelf_.at(delivery.parcel).slot.length > 0 || divert(key, delivery)) {
    apply(delivery.state, Trigger::kRoom);
  }
  const auto leader = std::ranges::min_element(delivery.senders, {}, [this](RemoteRequestId claim) {
    return std::pair(!senders_.at(claim).committed, senders_.at(claim).turn);
  });
  if (leader != delivery.senders.end() && senders_.at(*leader).committed) {
    apply(delivery.state, Trigger::kCommit);
    if (delivery.state == DeliveryState::kFilling) start_copy(key, delivery, *leader);
  }
  if (delivery.content.empty() && delivery.senders.size() > 1) {
    for (const RemoteRequestId claim : delivery.senders) pulls_.want_sum(senders_.at(claim).pull);
  }
  report(delivery, shortage);
  if (delivery.state != DeliveryState::kReady) return true;
  compare_senders(key, {shelf_.at(delivery.parcel).checksum, delivery.parcel});
  if (deliveries_.contains(key)) hand_over(key, delivery);
  return true;
}

void Deliveries::on_room(OpId parcel) { mark(fillings_.at(parcel)); }

void Deliveries::on_pull_ended(const Pulls::Ended& ended) {
  const auto& [op, outcome, checksum] = ended;
  if (!copies_.contains(op)) {
    if (const auto claim = repeats_.conclude(op)) on_compared(*claim, outcome);
    return;
  }
  const Copy copy = std::move(copies_.extract(op).mapped());
  const auto leader = senders_.find(copy.leader);
  if (leader != senders_.end()) {
    leader->second.pull = 0;
    leader->second.copied = !outcome;
    leader->second.agrees |= !outcome;
  }
  if (copy.parcel == 0) return on_landed(copy, ended);

  Filling& filling = fillings_.at(copy.parcel);
  filling.pull = 0;
  mark(filling);
  if (!outcome || filling.keys.empty()) fillings_.erase(copy.parcel);
  if (!outcome) {
    shelf_.on_full(copy.parcel, checksum);
  } else if (leader != senders_.end()) {
    refuse(copy.leader, *outcome);
    drop(copy.leader, Trigger::kFail, outcome);
  }
  shelf_.let_go(copy.parcel);
}

// For a copy into a take's `out`. If the take has given up, or its `out` is to blame, the sender stays.
void Deliveries::on_landed(const Copy& copy, const Pulls::Ended& ended) {
  const std::string& key = copy.key;
  if (!deliveries_.contains(key) || deliveries_.at(key).take != ended.op) return;
  if (const Outcome& why = ended.outcome) {
    const Code code = why->code();
    if (senders_.contains(copy.leader) && code != Code::kCancelled && code != Code::kTimeout &&
        code != Code::kInvalidArgument) {
      refuse(copy.leader, *why);
      drop(copy.leader, Trigger::kFail, why);
    }
    if (deliveries_.contains(key)) displace(key, *why);
    return;
  }
  Delivery& delivery = deliveries_.at(key);
  become_ready(key, delivery);
  delivery.confirmed = true;
  report(delivery, nullptr);
  compare_senders(key, {ended.checksum});
  end(key, Trigger::kTake, std::nullopt);
}

// May end a delivery that is not confirmed.
void Deliveries::compare_senders(const std::string& key, Repeats::Earlier earlier) {
  std::vector<std::pair<RemoteRequestId, Outcome>> failures;
  for (const RemoteRequestId claim : deliveries_.at(key).senders) {
    const Sender& sender = senders_.at(claim);
    if (sender.agrees || repeats_.contains(claim)) continue;
    const Outcome problem = attempt([&] { repeats_.compare(claim, sender.push, sender.abilities, earlier); });
    if (problem) failures.emplace_back(claim, problem);
  }
  for (const auto& [claim, problem] : failures) on_compared(claim, problem);
}

// The announcement has no delivery if that was taken meanwhile, or is one that was given back.
void Deliveries::on_compared(RemoteRequestId claim, const Outcome& outcome) {
  const auto sender = senders_.find(claim);
  if (const Outcome why = is_corrupt(outcome) ? key_in_use("the bytes differ") : outcome) {
    refuse(claim, *why);
    if (sender != senders_.end()) drop(claim, Trigger::kFail, why);
  } else if (sender == senders_.end()) {
    context_.send(claim.session, wire::Progress{claim.request, wire::Step::kShared});
  } else {
    sender->second.agrees = true;
    expiries_.set(sender->second.key, context_.now + ttl_);
    marked_.push_back(sender->second.key);
  }
}

// Lets the delivery land in the `out` of a take that waits for it, which needs no room in the pool.
bool Deliveries::divert(const std::string& key, Delivery& delivery) {
  const auto take = takes_.first(key, delivery.content, *delivery.manifest);
  if (!take || !takes_.at(*take).out) return false;
  leave_parcel(key, delivery);
  delivery.take = *take;
  return true;
}

void Deliveries::start_copy(const std::string& key, Delivery& delivery, RemoteRequestId leader) {
  Pulls::Request request{.address = "", .tag = {}, .timeout = kLongestPush, .into_pool = false};
  OpId op = delivery.take;
  if (op != 0) {
    if (!takes_.contains(op)) return;
    label(op, delivery);
    request.timeout = std::max(takes_.remove(op).deadline - context_.now, Duration(1));
  } else {
    const Shelf::Parcel& parcel = shelf_.at(delivery.parcel);
    if (parcel.is_full) return become_ready(key, delivery);
    Filling& filling = fillings_.at(delivery.parcel);
    if (filling.pull != 0) return;
    op = filling.pull = context_.new_id();
    shelf_.hold(delivery.parcel);
    context_.emit(Fill{op, parcel.slot, parcel.manifest});
  }
  Sender& sender = senders_.at(leader);
  sender.pull = op;
  request.push = sender.push;
  copies_.emplace(op, Copy{leader, key, delivery.parcel});
  pulls_.fetch(op, std::move(request), leader.session, sender.abilities);
}

void Deliveries::become_ready(const std::string& key, Delivery& delivery) {
  apply(delivery.state, Trigger::kFull);
  expiries_.set(key, context_.now + ttl_);
  watches_.publish({Event::Kind::kReady, "", key, delivery.group, delivery.content});
}

void Deliveries::report(const Delivery& delivery, const std::function<Error(OpId)>& shortage) {
  for (const RemoteRequestId claim : delivery.senders) {
    Sender& sender = senders_.at(claim);
    wire::Progress progress{claim.request, wire::Step::kReserved};
    if (delivery.state == DeliveryState::kWaiting) progress.step = wire::Step::kWaiting;
    if (delivery.state == DeliveryState::kReady) {
      // Not even room is promised before the comparison, so that other bytes reach none of the other ranks.
      if (!sender.agrees) continue;
      progress.step = sender.copied ? wire::Step::kCopied : wire::Step::kShared;
    }
    // A sender that came committed is not waiting to hear of room.
    const bool is_news = sender.step != progress.step &&
                         (sender.step || !sender.committed || progress.step != wire::Step::kReserved);
    if (!is_news) continue;
    if (progress.step == wire::Step::kWaiting) progress.reason = shortage(delivery.parcel).what();
    sender.step = progress.step;
    context_.send(claim.session, std::move(progress));
  }
}

void Deliveries::hand_over(const std::string& key, const Delivery& delivery) {
  const auto take = takes_.first(key, delivery.content, *delivery.manifest);
  if (!take) return;
  adopt(*take);
  label(*take, delivery);
  shelf_.hold(delivery.parcel);
  shelf_.hold_for(*take, delivery.parcel);
  const Shelf::Parcel& parcel = shelf_.at(delivery.parcel);
  context_.emit(Hand{*take, delivery.parcel, parcel.slot, parcel.manifest, delivery.manifest->metadata,
                     !delivery.content.empty(), parcel.checksum});
  end(key, Trigger::kTake, std::nullopt);
}

void Deliveries::hand_over_returned(const std::string& key) {
  if (returns_.first(key) == nullptr) return;
  while (const Returns::Item* item = returns_.first(key)) {
    const auto take = takes_.first(key, item->receipt->content, *item->receipt->manifest);
    if (!take) break;
    adopt(*take);
    returns_.hand(*item, *take);
    if (!deliveries_.contains(key)) endings_.put(key, {DeliveryState::kTaken, std::nullopt}, context_.now);
  }
  // A later delivery may have counted on one of those takes.
  const OpId take = deliveries_.contains(key) ? deliveries_.at(key).take : 0;
  if (take != 0 && !takes_.contains(take) && !copies_.contains(take)) {
    displace(key, Error(Code::kCancelled, "it was given an earlier delivery"));
  }
}

// A delivery that has come at the last moment gets time for its copy.
void Deliveries::adopt(OpId take) {
  const Duration left = takes_.remove(take).deadline - context_.now;
  pulls_.adopt(take, left == Duration::zero() ? left : std::max(left, kFenceTimeout));
}

void Deliveries::label(OpId take, const Delivery& delivery) {
  if (!delivery.group.empty() || !delivery.content.empty()) {
    context_.emit(Label{take, delivery.group, delivery.content});
  }
}

void Deliveries::mark(const Filling& filling) {
  marked_.insert(marked_.end(), filling.keys.begin(), filling.keys.end());
}

}  // namespace towline::protocol
