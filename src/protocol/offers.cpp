#include "protocol/offers.h"

#include "base/safeguard.h"

namespace towline::protocol {
namespace {

// An offer with so many readers is for whoever may come, and waits for nobody.
constexpr std::uint64_t kAnyReaders = 1000;

// Keys and pushes share one table, and cannot collide in it.
std::string name_of(const std::string& key, OpId push = 0) {
  return push == 0 ? 'k' + key : 'p' + std::to_string(push);
}

}  // namespace

void Offers::put(OpId op, Offer offer) {
  const std::string name = name_of(offer.tag.key, offer.is_push ? op : 0);
  if (!offer.is_push) supersede(offer.tag.key);
  if (!offer.is_push) item_timers_.set(op, context_.now + offer.ttl);
  for (const Range range : offer.lent) lent_.add(range);
  const bool is_for_anybody = !offer.is_push && offer.readers >= kAnyReaders;
  items_.emplace(op, Item{std::move(offer), name}).first->second.is_for_anybody = is_for_anybody;
  open_.emplace(name, op);
  serve(name);
}

void Offers::lend_once(OpId op, RemoteRequestId claim, wire::Abilities abilities, Selection select) {
  put(op, {.tag = {}, .is_push = true});
  items_.at(op).is_lent_once = true;
  on_get(claim.session, {claim.request, "", false, abilities, std::move(select), op});
  if (!readers_.contains(claim)) withdraw(op, std::nullopt);
}

bool Offers::withdraw(OpId op, const Outcome& why) {
  const auto found = items_.find(op);
  if (found == items_.end() || found->second.phase >= Phase::kEnding) return false;
  while (!found->second.leases.empty()) {
    const RemoteRequestId claim = *found->second.leases.begin();
    recall(claim);
    deny(claim, Code::kExpired,
         cat("the source withdrew the offer during the read (", why ? why->what() : "it is complete", ")"));
  }
  end(op, why);
  return true;
}

void Offers::supersede(const std::string& key) {
  if (const auto old = open_.find(name_of(key)); old != open_.end()) {
    withdraw(old->second, Error(Code::kExpired, "the offer was replaced by a later put"));
  }
}

void Offers::retire_all(const Error& why) {
  for (const OpId op : keys_of(items_)) {
    if (items_.at(op).phase == Phase::kOpen && !items_.at(op).offer.is_push) retire(op, why);
  }
}

std::vector<std::string> Offers::unread() const {
  std::vector<std::string> keys;
  for (const auto& [op, item] : items_) {
    const Offer& offer = item.offer;
    const bool is_awaited = offer.readers > item.leases.size() && !item.is_for_anybody;
    if (item.phase == Phase::kOpen && !offer.is_push && is_awaited) keys.push_back(offer.tag.key);
  }
  return keys;
}

void Offers::check_unused(RemoteRequestId claim) const {
  if (readers_.contains(claim)) fail(Code::kRefused, "a request is malformed");
}

void Offers::on_get(SessionId session, wire::Get get) {
  const RemoteRequestId claim{session, get.request};
  check_unused(claim);
  if (get.key.size() > wire::kMaxKeyBytes) fail(Code::kRefused, "a request is malformed");
  if (claims_of_[session] >= kMaxRequestsPerSession) {
    return deny(claim, Code::kUnavailable,
                cat("the peer takes at most ", kMaxRequestsPerSession, " reads at once from one node"));
  }
  ++claims_of_[session];
  ++waiting_count_;
  const std::string name = name_of(get.key, get.push);
  queues_[name].emplace(next_turn_, claim);
  const Reader& reader =
      readers_.emplace(claim, Reader{name, get.abilities, std::move(get.select), next_turn_++}).first->second;
  serve(name);
  if (reader.stage == Stage::kWaiting && !get.wait) {
    deny(claim, Code::kNotFound,
         open_.contains(name) ? "other reads have claimed all readers of the offer"
                              : "the peer has no such key");
    end_claim(claim, false);
  }
}

void Offers::on_release(SessionId session, const wire::Release& release) {
  end_claim({session, release.request}, release.consumed);
}

void Offers::on_session_closed(SessionId session) {
  std::vector<RemoteRequestId> waiting;
  std::vector<RemoteRequestId> leased;
  for (auto at = readers_.lower_bound({session, 0}); at != readers_.end() && at->first.session == session;
       ++at) {
    (at->second.stage == Stage::kWaiting ? waiting : leased).push_back(at->first);
  }
  // In this order, so that a lease that ends does not pass to another reader of the same session.
  for (const RemoteRequestId claim : waiting) end_claim(claim, false);
  for (const RemoteRequestId claim : leased) end_claim(claim, false);
}

void Offers::decline(RemoteRequestId claim, const Error& why) {
  deny(claim, why.code(), why.what());
  end_claim(claim, false);
}

void Offers::on_recalled(RemoteRequestId claim) {
  const OpId op = readers_.at(claim).item;
  erase(claim);
  --items_.at(op).recalls;
  finish_if_quiet(op);
}

void Offers::tick() {
  while (const auto claim = lease_timers_.pop(context_.now)) {
    decline(*claim, make_error(Code::kExpired, "the read outlasted the source's max_lease of ",
                               format_duration(max_lease_)));
  }
  while (const auto op = item_timers_.pop(context_.now)) {
    Item& item = items_.at(*op);
    if (item.phase == Phase::kOpen) {
      retire(*op, make_error(Code::kExpired, "the ttl of ", format_duration(item.offer.ttl),
                             " passed before ", item.offer.readers, " more reader(s) came"));
    } else {
      item.phase = Phase::kUnfenced;
      ++unfenced_;
      context_.emit(Finish{
          *op, Error(Code::kUnfenced, "a thread is stuck reading the source, which stays referenced")});
    }
  }
}

void Offers::serve(const std::string& name) {
  const auto open = open_.find(name);
  if (open == open_.end()) return;
  Item& item = items_.at(open->second);
  while (item.leases.size() < item.offer.readers && queues_.contains(name)) {
    const RemoteRequestId claim = queues_.at(name).begin()->second;
    stop_waiting(claim);
    Reader& reader = readers_.at(claim);
    reader.stage = Stage::kLeased;
    reader.item = open->second;
    item.leases.insert(claim);
    ++lease_count_;
    lease_timers_.set(claim, context_.now + max_lease_);
    context_.emit(Lend{claim, reader.item, reader.abilities, std::move(reader.select), item.is_for_anybody});
  }
}

void Offers::stop_waiting(RemoteRequestId claim) {
  const Reader& reader = readers_.at(claim);
  const auto queue = queues_.find(reader.name);
  queue->second.erase(reader.turn);
  if (queue->second.empty()) queues_.erase(queue);
  --waiting_count_;
}

void Offers::recall(RemoteRequestId claim, bool was_consumed) {
  Reader& reader = readers_.at(claim);
  Item& item = items_.at(reader.item);
  reader.stage = Stage::kRecalled;
  item.leases.erase(claim);
  --lease_count_;
  ++item.recalls;
  lease_timers_.clear(claim);
  if (TOWLINE_WITHOUT(waiting_for_revocation)) {
    erase(claim);
    --item.recalls;
    return;
  }
  context_.emit(Recall{claim, was_consumed, reader.bytes});
}

// A claim that is unknown or recalled is one whose release crossed its denial.
void Offers::end_claim(RemoteRequestId claim, bool consumed) {
  const auto found = readers_.find(claim);
  if (found == readers_.end() || found->second.stage == Stage::kRecalled) return;
  if (found->second.stage == Stage::kWaiting) {
    stop_waiting(claim);
    return erase(claim);
  }
  const OpId op = found->second.item;
  Item& item = items_.at(op);
  recall(claim, consumed);
  if (item.is_lent_once || (consumed && --item.offer.readers == 0)) {
    end(op, std::nullopt);
  } else if (item.phase == Phase::kOpen) {
    serve(item.name);
  } else if (item.leases.empty()) {
    end(op, item.outcome);
  }
}

void Offers::retire(OpId op, const Error& why) {
  Item& item = items_.at(op);
  if (item.leases.empty()) return end(op, why);
  unlist(op);
  item.phase = Phase::kRetired;
  item.outcome = why;
  item_timers_.clear(op);
}

void Offers::end(OpId op, Outcome outcome) {
  unlist(op);
  Item& item = items_.at(op);
  item.phase = Phase::kEnding;
  item.outcome = std::move(outcome);
  item_timers_.set(op, context_.now + kFenceTimeout);
  finish_if_quiet(op);
}

void Offers::unlist(OpId op) {
  const Item& item = items_.at(op);
  if (item.phase == Phase::kOpen) open_.erase(item.name);
}

void Offers::finish_if_quiet(OpId op) {
  const Item& item = items_.at(op);
  if (item.phase < Phase::kEnding || item.recalls > 0) return;
  if (item.phase == Phase::kUnfenced) {
    --unfenced_;
  } else {
    context_.emit(Finish{op, item.outcome});
  }
  context_.emit(Forget{op});
  for (const Range range : item.offer.lent) lent_.remove(range);
  item_timers_.clear(op);
  items_.erase(op);
}

void Offers::deny(RemoteRequestId claim, Code code, std::string reason) {
  context_.send(claim.session, wire::Deny{claim.request, code, std::move(reason)});
}

void Offers::erase(RemoteRequestId claim) {
  readers_.erase(claim);
  if (--claims_of_.at(claim.session) == 0) claims_of_.erase(claim.session);
}

}  // namespace towline::protocol
