#include "memory/pool_space.h"

#include <unistd.h>

#include <algorithm>

#include "base/options.h"
#include "base/safeguard.h"

namespace towline {
namespace {

// In a full cache each new item cuts a gap in two, and gaps seldom join. Left alone, all would end up as
// single pages. So an item whose extents would average less than this part of the pool evicts its full size.
constexpr std::uint64_t kExtentsPerPool = PoolSpace::kMostExtents / 4;
// Bounds the search for a place that begins with an old item.
constexpr std::size_t kMostCandidates = 64;

std::size_t mappings_of(const Slot& slot) { return slot.is_scattered() ? slot.extents().size() : 0; }

}  // namespace

// Only whole pages of the host can be mapped side by side.
PoolSpace::PoolSpace(const Options& options)
    : can_scatter_(parse_device(options.device) == kHost &&
                   ::sysconf(_SC_PAGESIZE) == Allocator::kAlignment && !TOWLINE_WITHOUT(scattered_slots)),
      all_(options.pool),
      pinned_(options.pool) {}

std::size_t PoolSpace::most_extents(const Slot& leaving) const {
  const std::size_t taken = scattered_extents_ - mappings_of(leaving);
  return can_scatter_ && taken < kMostExtents ? kMostExtents - taken : 1;
}

Slot PoolSpace::allocate(std::uint64_t bytes, std::vector<Victim>& victims) {
  const std::uint64_t length = Allocator::rounded(bytes);
  if (all_.largest_gap() < length && most_extents() > 1) evict_by_age(length, victims);
  if (!all_.fits(length, most_extents())) {
    const Slot place = choose_place(length);
    for (const Range extent : place.extents()) {
      for (auto next = evictable_.upper_bound(extent.offset);
           next != evictable_.end() && next->second.first.offset < extent.end();
           next = evictable_.upper_bound(extent.offset)) {
        evict(next->second.second, victims);
      }
    }
  }
  Slot slot = all_.find(length);
  claim(slot);
  return slot;
}

void PoolSpace::claim(const Slot& slot) {
  reclaim(slot);
  scattered_extents_ += mappings_of(slot);
}

void PoolSpace::reclaim(const Slot& slot) {
  all_.claim(slot);
  pinned_.claim(slot);
}

void PoolSpace::free(const Slot& slot) {
  pin(slot);
  all_.free(slot);
  pinned_.free(slot);
  scattered_extents_ -= mappings_of(slot);
}

void PoolSpace::set_evictable(const Slot& slot, std::uint64_t item) {
  const auto place = oldest_first_.insert(oldest_first_.end(), {item, slot});
  for (const Range extent : slot.extents()) evictable_.try_emplace(extent.end(), extent, place);
  pinned_.free(slot);
}

void PoolSpace::pin(const Slot& slot) {
  const auto found = evictable_.find(slot.first.end());
  if (found == evictable_.end()) return;
  oldest_first_.erase(found->second.second);
  for (const Range extent : slot.extents()) evictable_.erase(extent.end());
  pinned_.claim(slot);
}

std::uint64_t PoolSpace::evict(Victims::iterator which, std::vector<Victim>& victims) {
  const Slot& slot = victims.emplace_back(*which).slot;
  free(slot);
  return slot.length;
}

void PoolSpace::evict_by_age(std::uint64_t length, std::vector<Victim>& victims) {
  std::uint64_t evicted = 0;
  while (all_.free_bytes() < length) evicted += evict(oldest_first_.begin(), victims);
  if (all_.fits(length, length / std::max(all_.capacity() / kExtentsPerPool, Allocator::kAlignment) + 1))
    return;
  while (evicted < length && all_.largest_gap() < length && !oldest_first_.empty()) {
    evicted += evict(oldest_first_.begin(), victims);
  }
}

// The oldest item that has enough unpinned room around it gives way, and so do its neighbours.
Slot PoolSpace::choose_place(std::uint64_t length) const {
  std::size_t tried = 0;
  for (auto old = oldest_first_.begin(); old != oldest_first_.end() && tried++ < kMostCandidates; ++old) {
    const Range around = pinned_.gap_at(old->slot.first.offset);
    if (around.length < length) continue;
    const std::uint64_t start = std::min(all_.gap_at(old->slot.first.offset).offset, around.end() - length);
    return {.length = length, .first = {start, length}};
  }
  return pinned_.find(length);
}

}  // namespace towline
