#include "protocol/shelf.h"

#include <algorithm>

#include "base/safeguard.h"

namespace towline::protocol {

OpId Shelf::acquire(const std::string& content, std::shared_ptr<const Manifest> manifest,
                    const std::string& key) {
  if (const auto known = by_content_.find(content); known != by_content_.end()) {
    if (const Outcome conflict =
            attempt([&] { manifest->match(*at(known->second).manifest, "the earlier item"); })) {
      fail(Code::kInvalidArgument, "content ", quote(content),
           " is known with other tensors: ", conflict->what());
    }
    count_request(true);
    hold(known->second);
    return known->second;
  }
  if (!content.empty()) count_request(false);
  // Even an empty item takes a slot, so that the pool bounds the number of parcels.
  const OpId id = context_.new_id();
  admission_.request(id, {Use::kReceived, std::max<std::uint64_t>(manifest->placed_bytes(), 1), key});
  parcels_.emplace(id, Parcel{.content = content, .manifest = std::move(manifest), .holders = 1});
  if (!content.empty()) by_content_.emplace(content, id);
  return id;
}

void Shelf::adopt(const std::string& content, std::shared_ptr<const Manifest> manifest, const Slot& slot) {
  if (find_full(content)) return;
  if (TOWLINE_WITHOUT(keeping_over_filling_content) && by_content_.contains(content)) return;
  // A push of it may yet fail. It goes on, for its own deliveries alone.
  if (const auto filling = by_content_.find(content); filling != by_content_.end()) evict(filling->second);
  const OpId id = context_.new_id();
  by_content_.emplace(content, id);
  parcels_.emplace(id, Parcel{content, std::move(manifest), slot, true, 1});
  adopted_.emplace(slot.id, id);
}

void Shelf::free(const Slot& slot) {
  const auto parcel = adopted_.extract(slot.id);
  parcel ? let_go(parcel.mapped()) : admission_.free(slot);
}

void Shelf::hold_for(OpId op, OpId parcel) {
  hold(parcel);
  held_for_.emplace(op, parcel);
}

void Shelf::release(OpId op) {
  if (const auto parcel = held_for_.extract(op)) let_go(parcel.mapped());
}

void Shelf::distrust(OpId op) {
  if (TOWLINE_WITHOUT(evicting_damaged_content)) return;
  const auto held = held_for_.find(op);
  if (held != held_for_.end() && !at(held->second).content.empty()) evict(held->second);
}

void Shelf::hold(OpId parcel) {
  Parcel& held = parcels_.at(parcel);
  if (held.holders++ == 0) admission_.pin(held.slot);
}

void Shelf::let_go(OpId parcel) {
  Parcel& held = parcels_.at(parcel);
  if (--held.holders > 0) return;
  if (held.is_full && !held.content.empty()) return admission_.set_evictable(held.slot, parcel);
  if (!admission_.withdraw(parcel)) admission_.free(held.slot);
  by_content_.erase(held.content);
  parcels_.erase(parcel);
}

std::size_t Shelf::clear() {
  const std::size_t count = by_content_.size();
  while (!by_content_.empty()) evict(by_content_.begin()->second);
  return count;
}

std::optional<OpId> Shelf::find_full(const std::string& content) const {
  const auto known = by_content_.find(content);
  return known != by_content_.end() && at(known->second).is_full ? std::optional(known->second)
                                                                 : std::nullopt;
}

void Shelf::report(Stats& stats) const {
  stats.cache_hits = hits_;
  stats.cache_misses = misses_;
  stats.evictions = evictions_;
}

void Shelf::evict(OpId parcel) {
  hold(parcel);
  forget_content(parcels_.at(parcel));
  let_go(parcel);
}

void Shelf::on_evicted(OpId parcel) { forget_content(parcels_.extract(parcel).mapped()); }

void Shelf::forget_content(Parcel& parcel) {
  const std::string content = std::exchange(parcel.content, {});
  by_content_.erase(content);
  if (!parcel.is_full) return;
  ++evictions_;
  watches_.publish({.kind = Event::Kind::kEvicted, .content = content});
}

}  // namespace towline::protocol
