// How a delivery gets from its announcement to its taker.
#include <algorithm>

#include "protocol/deliveries.h"

namespace towline::protocol {

bool Deliveries::step(const std::function<Error(OpId)>& shortage) {
  if (marked_.empty()) return false;
  const std::string key = std::move(marked_.front());
  marked_.pop_front();
  const auto found = deliveries_.find(key);
  if (found == deliveries_.end()) return true;
  Delivery& delivery = found->second;

  if (delivery.take != 0 || shelf_.at(delivery.parcel).slot.length > 0 || divert(key, delivery)) {
    apply(delivery.state, Trigger::kRoom);
  }
  const auto leader =
      std::ranges::find_if(delivery.senders, [this](Claim claim) { return senders_.at(claim).committed; });
  if (leader != delivery.senders.end()) {
    apply(delivery.state, Trigger::kCommit);
    if (delivery.state == DeliveryState::kFilling) start_copy(key, delivery, *leader);
  }
  report(delivery, shortage);
  if (delivery.state == DeliveryState::kReady) hand_over(key, delivery);
  return true;
}

void Deliveries::on_room(OpId parcel) { mark(fillings_.at(parcel)); }

void Deliveries::on_pull_ended(const Pulls::Ended& ended) {
  const auto& [op, outcome, checksum] = ended;
  const Copy copy = std::move(copies_.extract(op).mapped());
  const auto leader = senders_.find(copy.leader);
  if (leader != senders_.end()) {
    leader->second.pull = 0;
    leader->second.copied = !outcome;
  }

  if (copy.parcel == 0) {
    const auto found = deliveries_.find(copy.key);
    if (found == deliveries_.end() || found->second.take != op) return;
    if (outcome) return end(copy.key, Trigger::kFail, outcome);
    become_ready(copy.key, found->second);
    report(found->second, nullptr);
    return end(copy.key, Trigger::kTake, std::nullopt);
  }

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

// Lets the delivery land in the `out` of a take that waits for it, which needs no room in the pool.
bool Deliveries::divert(const std::string& key, Delivery& delivery) {
  const auto take = takes_.first(key, delivery.content, *delivery.manifest);
  if (!take || !takes_.at(*take).out) return false;
  leave_parcel(key, delivery);
  delivery.take = *take;
  return true;
}

void Deliveries::start_copy(const std::string& key, Delivery& delivery, Claim leader) {
  Pulls::Request request{.address = "", .tag = {}, .timeout = kLongestPush, .into_pool = false};
  OpId op = delivery.take;
  if (op != 0) {
    if (!takes_.contains(op)) return;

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
  for (const Claim claim : delivery.senders) {
    Sender& sender = senders_.at(claim);
    wire::Progress progress{claim.request, wire::Step::kReserved};
    if (delivery.state == DeliveryState::kWaiting) progress.step = wire::Step::kWaiting;
    if (delivery.state == DeliveryState::kReady) {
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
  // The delivery is used up now, so one that has come at the last moment gets time for its copy.
  const Duration left = takes_.remove(*take).deadline - context_.now;
  pulls_.adopt(*take, left == Duration::zero() ? left : std::max(left, kFenceTimeout));
  shelf_.hold(delivery.parcel);
  shelf_.hold_for(*take, delivery.parcel);
  const Shelf::Parcel& parcel = shelf_.at(delivery.parcel);
  context_.emit(Hand{*take, delivery.parcel, parcel.slot, parcel.manifest, delivery.manifest->metadata,
                     !delivery.content.empty(), parcel.checksum});
  end(key, Trigger::kTake, std::nullopt);
}

void Deliveries::mark(const Filling& filling) {
  marked_.insert(marked_.end(), filling.keys.begin(), filling.keys.end());
}

}  // namespace towline::protocol
