#include "protocol/offers.h"

namespace towline::protocol {

void Offers::put(OpId op, Offer offer, Time now) {
  const std::string key = offer.tag.key;
  supersede(key, now);
  item_timers_.set(op, now + offer.ttl);
  for (const Range range : offer.lent) lent_.add(range);
  items_.emplace(op, Item{std::move(offer)});
  open_.emplace(key, op);
  serve(key, now);
}

bool Offers::withdraw(OpId op, const Error& why, Time now) {
  const auto found = items_.find(op);
  if (found == items_.end() || found->second.phase >= Phase::kEnding) return false;
  while (!found->second.leases.empty()) {
    const Claim claim = *found->second.leases.begin();
    recall(claim);
    deny(claim, Code::kExpired, cat("the source withdrew the offer during the read (", why.what(), ")"));
  }
  end(op, why, now);
  return true;
}

void Offers::supersede(const std::string& key, Time now) {
  if (const auto old = open_.find(key); old != open_.end()) {
    withdraw(old->second, Error(Code::kExpired, "the offer was replaced by a later put"), now);
  }
}

std::uint64_t Offers::copied_bytes(const std::string& key) const {
  const auto open = open_.find(key);
  return open == open_.end() ? 0 : items_.at(open->second).offer.copied_bytes;
}

void Offers::retire_all(const Error& why, Time now) {
  while (!open_.empty()) retire(open_.begin()->second, why, now);
}

void Offers::on_get(SessionId session, const wire::Get& get, Time now) {
  const Claim claim{session, get.request};
  if (readers_.contains(claim) || get.key.size() > wire::kMaxKeyBytes)
    fail(Code::kRefused, "a request is malformed");
  if (claims_of_[session] >= kMaxClaimsPerSession) {
    return deny(claim, Code::kRefused,
                cat("the peer takes at most ", kMaxClaimsPerSession, " reads at once from one node"));
  }
  ++claims_of_[session];
  ++waiting_count_;
  queues_[get.key].emplace(next_turn_, claim);
  const Reader& reader = readers_.emplace(claim, Reader{get.key, get.abilities, next_turn_++}).first->second;
  serve(get.key, now);
  if (reader.stage == Stage::kWaiting && !get.wait) {
    deny(claim, Code::kNotFound,
         open_.contains(get.key) ? "other reads have claimed all readers of the offer"
                                 : "the peer has no such key");
    end_claim(claim, false, now);
  }
}

void Offers::on_release(SessionId session, const wire::Release& release, Time now) {
  end_claim({session, release.request}, release.consumed, now);
}

void Offers::on_session_closed(SessionId session, Time now) {
  std::vector<Claim> waiting;
  std::vector<Claim> leased;
  for (auto at = readers_.lower_bound({session, 0}); at != readers_.end() && at->first.session == session;
       ++at) {
    (at->second.stage == Stage::kWaiting ? waiting : leased).push_back(at->first);
  }
  // In this order, so that a lease that ends does not pass to another reader of the same session.
  for (const Claim claim : waiting) end_claim(claim, false, now);
  for (const Claim claim : leased) end_claim(claim, false, now);
}

void Offers::on_recalled(Claim claim) {
  const OpId op = readers_.at(claim).item;
  erase(claim);
  --items_.at(op).recalls;
  finish_if_quiet(op);
}

void Offers::tick(Time now) {
  while (const auto claim = lease_timers_.pop(now)) {
    deny(*claim, Code::kExpired,
         cat("the read outlasted the source's max_lease of ", format_duration(max_lease_)));
    end_claim(*claim, false, now);
  }
  while (const auto op = item_timers_.pop(now)) {
    Item& item = items_.at(*op);
    if (item.phase == Phase::kOpen) {
      retire(*op,
             make_error(Code::kExpired, "the ttl of ", format_duration(item.offer.ttl), " passed before ",
                        item.offer.readers, " more reader(s) came"),
             now);
    } else {
      item.phase = Phase::kUnfenced;
      ++unfenced_;
      actions_.emplace_back(Finish{
          *op, Error(Code::kUnfenced, "a thread is stuck reading the source, which stays referenced")});
    }
  }
}

std::vector<OpId> Offers::find(const Filter& filter) const {
  std::vector<OpId> found;
  for (const auto& [op, item] : items_) {
    if (filter.matches(item.offer.tag)) found.push_back(op);
  }
  return found;
}

void Offers::serve(const std::string& key, Time now) {
  const auto open = open_.find(key);
  if (open == open_.end()) return;
  Item& item = items_.at(open->second);
  while (item.leases.size() < item.offer.readers && queues_.contains(key)) {
    const Claim claim = queues_.at(key).begin()->second;
    stop_waiting(claim);
    Reader& reader = readers_.at(claim);
    reader.stage = Stage::kLeased;
    reader.item = open->second;
    item.leases.insert(claim);
    ++lease_count_;
    lease_timers_.set(claim, now + max_lease_);
    actions_.emplace_back(Lend{claim, reader.item, reader.abilities});
  }
}

void Offers::stop_waiting(Claim claim) {
  const Reader& reader = readers_.at(claim);
  const auto queue = queues_.find(reader.key);
  queue->second.erase(reader.turn);
  if (queue->second.empty()) queues_.erase(queue);
  --waiting_count_;
}

void Offers::recall(Claim claim) {
  Reader& reader = readers_.at(claim);
  Item& item = items_.at(reader.item);
  reader.stage = Stage::kRecalled;
  item.leases.erase(claim);
  --lease_count_;
  ++item.recalls;
  lease_timers_.clear(claim);
  actions_.emplace_back(Recall{claim});
}

// A claim that is unknown or recalled is one whose release crossed its denial.
void Offers::end_claim(Claim claim, bool consumed, Time now) {
  const auto found = readers_.find(claim);
  if (found == readers_.end() || found->second.stage == Stage::kRecalled) return;
  if (found->second.stage == Stage::kWaiting) {
    stop_waiting(claim);
    return erase(claim);
  }
  const OpId op = found->second.item;
  Item& item = items_.at(op);
  recall(claim);
  if (consumed && --item.offer.readers == 0) {
    end(op, std::nullopt, now);
  } else if (item.phase == Phase::kOpen) {
    serve(item.offer.tag.key, now);
  } else if (item.leases.empty()) {
    end(op, item.outcome, now);
  }
}

void Offers::retire(OpId op, const Error& why, Time now) {
  Item& item = items_.at(op);
  if (item.leases.empty()) return end(op, why, now);
  unlist(op);
  item.phase = Phase::kRetired;
  item.outcome = why;
  item_timers_.clear(op);
}

void Offers::end(OpId op, Outcome outcome, Time now) {
  unlist(op);
  Item& item = items_.at(op);
  item.phase = Phase::kEnding;
  item.outcome = std::move(outcome);
  item_timers_.set(op, now + kFenceTimeout);
  finish_if_quiet(op);
}

void Offers::unlist(OpId op) {
  const Item& item = items_.at(op);
  if (item.phase == Phase::kOpen) open_.erase(item.offer.tag.key);
}

void Offers::finish_if_quiet(OpId op) {
  const Item& item = items_.at(op);
  if (item.phase < Phase::kEnding || item.recalls > 0) return;
  if (item.phase == Phase::kUnfenced) {
    --unfenced_;
  } else {
    actions_.emplace_back(Finish{op, item.outcome});
  }
  actions_.emplace_back(Forget{op});
  for (const Range range : item.offer.lent) lent_.remove(range);
  item_timers_.clear(op);
  items_.erase(op);
}

void Offers::deny(Claim claim, Code code, std::string reason) {
  actions_.emplace_back(Send{claim.session, wire::Deny{claim.request, code, std::move(reason)}});
}

void Offers::erase(Claim claim) {
  readers_.erase(claim);
  if (--claims_of_.at(claim.session) == 0) claims_of_.erase(claim.session);
}

}  // namespace towline::protocol
