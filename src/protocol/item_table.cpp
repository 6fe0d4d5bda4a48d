#include "protocol/item_table.h"

#include "base/safeguard.h"

namespace towline::protocol {

Item& ItemTable::add(std::unique_ptr<Item>&& item) {
  Item& added = items_.add(std::move(item));
  by_kind_.at(static_cast<std::size_t>(added.kind)).push_back(added.link);
  added.held_since = now_;
  held_.push_back(added.among_held);
  for (const Range range : added.lent) lent_.add(range);
  return added;
}

Item& ItemTable::reserve(std::shared_ptr<const Manifest> manifest, Admission::Request request, Id user) {
  Item& item = add(std::make_unique<Item>(Item::Kind::kPooled, std::move(manifest), Layout()));
  item.user = user;
  item.has_room = request.bytes == 0;
  if (item.has_room) return item;
  if (const Outcome problem = attempt([&] { admission_.request(item.id, std::move(request)); })) {
    release(item);
    throw Error(*problem);
  }
  return item;
}

Item& ItemTable::acquire(const std::string& content, const std::shared_ptr<const Manifest>& manifest,
                         const std::string& key) {
  if (const auto known = by_content_.find(content); known != by_content_.end()) {
    if (const Outcome conflict =
            attempt([&] { manifest->match(*known->second->manifest, "the earlier item"); })) {
      fail(Code::kInvalidArgument, Reason::kMismatch, "content ", quote(content),
           " is known with other tensors: ", *conflict);
    }
    count_request(true);
    return hold(*known->second);
  }
  if (!content.empty()) count_request(false);
  // Even an empty item takes a slot, so that the pool bounds the number of deliveries.
  Item& item =
      reserve(manifest, {Use::kReceived, std::max<std::uint64_t>(manifest->placed_bytes(), 1), key}, 0);
  if (!content.empty()) by_content_.emplace(item.content = content, &item);
  return item;
}

Item& ItemTable::hold(Item& item) {
  if (item.holders++ > 0) return item;
  admission_.pin(item.slot);
  held_.push_back(item.among_held);
  item.group.clear();
  item.held_since = now_;
  return item;
}

void ItemTable::let_go(Item& item) {
  if (--item.holders > 0) return;
  item.among_held.unlink();
  if (item.is_full && !item.content.empty()) return admission_.set_evictable(item.slot, item.id);
  if (item.awaits_room()) admission_.withdraw(item.id);
  if (item.slot.length > 0) admission_.free(item.slot);
  forget_content(item);
  release(item);
}

void ItemTable::release(Item& item) {
  item.link.unlink();
  item.among_held.unlink();
  for (const Range range : item.lent) lent_.remove(range);
  for (const OpId withdrawal : item.withdrawals) callbacks_.on_quiet(withdrawal);
  released_.push(items_.take(item.id));
}

// An item of no bytes has no slot, and is not worth one.
void ItemTable::keep(Item& item, const std::string& content) {
  if (item.slot.length == 0 || !item.content.empty() || find_resident(content) != nullptr) return;
  // A push of it may yet fail. It goes on, for its own deliveries alone.
  if (const auto filling = by_content_.find(content); filling != by_content_.end()) {
    if (TOWLINE_WITHOUT(keeping_over_filling_content)) return;
    evict(*filling->second);
  }
  by_content_.emplace(content, &item);
  item.content = content;
  item.is_full = true;
}

Item* ItemTable::find_resident(const std::string& content) const {
  const auto known = by_content_.find(content);
  return known != by_content_.end() && known->second->is_full ? known->second : nullptr;
}

void ItemTable::evict(Item& item) {
  forget_content(hold(item));
  let_go(item);
}

void ItemTable::forget_content(Item& item) {
  if (item.content.empty()) return;
  const std::string content = std::exchange(item.content, {});
  by_content_.erase(content);
  if (!item.is_full) return;
  ++evictions_;
  callbacks_.on_evicted(content);
}

std::vector<Id> ItemTable::with_content() const {
  return items_.ids([](const Item& item) { return !item.content.empty(); });
}

Item* ItemTable::decide(OpId& replaced) {
  const auto decision = admission_.decide(lent_.bytes(), now_);
  if (!decision) return nullptr;
  for (const Id evicted : decision->evicted) {
    forget_content(*find(evicted));
    release(*find(evicted));
  }
  Item& item = *find(decision->id);
  replaced = decision->replaced;
  if (replaced != 0) return &item;
  item.slot = decision->slot;
  item.layout = pool_->layout(item.slot, *item.manifest);
  item.has_room = has_used_pool_ = true;
  return &item;
}

std::vector<Tensor> ItemTable::tensors_of(const Item& item) const {
  return item.kind == Item::Kind::kPooled ? place(*item.manifest, *pool_, item.slot) : item.tensors;
}

void ItemTable::report(Stats& stats) const {
  admission_.report(stats);
  stats.cache_hits = hits_;
  stats.cache_misses = misses_;
  stats.evictions = evictions_;
}

std::vector<Tensor> place(const Manifest& manifest, const Pool& pool, const Slot& slot,
                          const std::shared_ptr<void>& owner) {
  alignas(256) static char nowhere = 0;
  return manifest.place(slot.length > 0 ? pool.address(slot) : &nowhere, pool.device(), owner);
}

}  // namespace towline::protocol
