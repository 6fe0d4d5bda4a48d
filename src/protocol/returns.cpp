#include "protocol/returns.h"

namespace towline::protocol {

void Returns::add(Item item) {
  const Place place{item.receipt->tag.key, item.receipt->turn};
  expiries_.set(place, context_.now + item.receipt->ttl);
  items_.emplace(place, std::move(item));
}

const Returns::Item* Returns::first(const std::string& key,
                                    const std::function<bool(const Receipt&)>& suits) const {
  if (items_.empty()) return nullptr;
  for (auto at = items_.lower_bound({key, 0}); at != items_.end() && at->first.first == key; ++at) {
    if (!suits || suits(*at->second.receipt)) return &at->second;
  }
  return nullptr;
}

void Returns::hand(const Item& item, OpId op) {
  context_.emit(HandAgain{op, item.op});
  remove({item.receipt->tag.key, item.receipt->turn});
}

std::vector<Returns::Item> Returns::drop(const Filter& filter) {
  std::vector<Item> dropped;
  for (const Place& place : keys_of(items_)) {
    if (filter.matches(items_.at(place).receipt->tag)) dropped.push_back(remove(place));
  }
  return dropped;
}

std::optional<Returns::Item> Returns::drop_expired() {
  const auto place = expiries_.pop(context_.now);
  return place ? std::optional(remove(*place)) : std::nullopt;
}

std::vector<Returns::Item> Returns::all() const {
  std::vector<Item> items;
  items.reserve(items_.size());
  for (const auto& [place, item] : items_) items.push_back(item);
  return items;
}

Returns::Item Returns::remove(const Place& place) {
  expiries_.clear(place);
  Item item = std::move(items_.extract(place).mapped());
  context_.finish(item.op, std::nullopt);
  return item;
}

}  // namespace towline::protocol
