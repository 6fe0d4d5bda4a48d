#include "protocol/delivery_table.h"

#include "base/safeguard.h"

namespace towline {

std::string_view name(DeliveryState state) {
  static constexpr std::array<std::string_view, 9> kNames = {
      "unknown", "waiting", "reserved", "filling", "ready", "taken", "cancelled", "expired", "failed"};
  return kNames.at(static_cast<std::size_t>(state));
}

namespace protocol {
namespace {

std::string tombstone(const std::string& key, const std::string& group) {
  return std::to_string(key.size()) + ':' + key + group;
}

}  // namespace

// Those that were given back keep the order in which they were first taken.
Delivery& DeliveryTable::add(std::unique_ptr<Delivery> delivery) {
  List<Delivery>& same_key = lines_[delivery->tag.key].deliveries;
  if (!delivery->tag.group.empty()) by_group_[delivery->tag.group].push_back(delivery->by_group);
  Delivery& added = deliveries_.add(std::move(delivery));
  for (Delivery& other : same_key) {
    if (added.returned_turn == 0 || (other.returned_turn != 0 && other.returned_turn < added.returned_turn))
      continue;
    List<Delivery>::insert(added.by_key, other.by_key);
    return added;
  }
  same_key.push_back(added.by_key);
  return added;
}

std::unique_ptr<Delivery> DeliveryTable::take(Delivery& delivery) {
  delivery.by_key.unlink();
  by_group_.remove(delivery.tag.group, delivery.by_group);
  tidy(delivery.tag.key);
  return deliveries_.take(delivery.id);
}

const DeliveryTable::Line* DeliveryTable::line(const std::string& key) const {
  const auto found = lines_.find(key);
  return found == lines_.end() ? nullptr : &found->second;
}

std::vector<Id> DeliveryTable::find(const Filter& filter) const {
  if (!filter.key && !filter.group) return deliveries_.ids([](const Delivery& /*any*/) { return true; });
  std::vector<Id> found;
  const auto search = [&](const List<Delivery>& candidates) {
    for (const Delivery& delivery : candidates) {
      if (filter.matches(delivery.tag)) found.push_back(delivery.id);
    }
  };
  if (filter.key) {
    if (const Line* same_key = line(*filter.key)) search(same_key->deliveries);
  } else if (const List<Delivery>* same_group = by_group_.find(filter.group.value_or(""))) {
    search(*same_group);
  }
  return found;
}

void DeliveryTable::remove_take(Operation& take) {
  take.in_line.unlink();
  tidy(take.tag.key);
}

void DeliveryTable::tidy(const std::string& key) {
  const auto found = lines_.find(key);
  if (found->second.deliveries.empty() && found->second.takes.empty()) lines_.erase(found);
}

void DeliveryTable::mark(Delivery& delivery) {
  if (!std::exchange(delivery.is_marked, true)) marked_.push_back(delivery.id);
}

void DeliveryTable::mark(const std::string& key) {
  if (const Line* found = line(key); found != nullptr && !found->deliveries.empty())
    mark(*found->deliveries.front());
}

Delivery* DeliveryTable::next_marked() {
  Delivery* next = nullptr;
  for (; next == nullptr && !marked_.empty(); marked_.pop_front()) next = find(marked_.front());
  if (next != nullptr) next->is_marked = false;
  return next;
}

void DeliveryTable::forbid(const Filter& filter, Time now) {
  if (!TOWLINE_WITHOUT(tombstones))
    tombstones_.put(tombstone(filter.key.value_or(""), filter.group.value_or("")), true, now);
}

bool DeliveryTable::is_forbidden(const Tag& tag, Time now) const {
  const auto has = [&](const std::string& key, const std::string& group) {
    return tombstones_.find(tombstone(key, group), now) != nullptr;
  };
  return has(tag.key, "") || (!tag.group.empty() && (has("", tag.group) || has(tag.key, tag.group)));
}

DeliveryState DeliveryTable::state(const std::string& key, Time now) const {
  if (const Line* found = line(key); found != nullptr && !found->deliveries.empty())
    return found->deliveries.front()->state;
  if (is_forbidden({key}, now)) return DeliveryState::kCancelled;
  const Ending* ending = endings.find(key, now);
  return ending != nullptr ? ending->state : DeliveryState::kUnknown;
}

}  // namespace protocol
}  // namespace towline
