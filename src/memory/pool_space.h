#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <vector>

#include "memory/allocator.h"
#include "towline/options.h"

namespace towline {

/// Decides where a slot lies in a pool, and which cached items give way to it. Touches no memory.
class PoolSpace {
 public:
  /// Caps the extents of all scattered slots together. Each may become a mapping, of which the kernel allows
  /// a process 65,530 by default.
  static constexpr std::size_t kMostExtents = 16384;

  /// An item that was evicted, and the slot that it had.
  struct Victim {
    std::uint64_t item;
    Slot slot;
  };

  explicit PoolSpace(const Options& options);

  /// How many extents the next slot may have, if `leaving` is freed first.
  std::size_t most_extents(const Slot& leaving = {}) const;
  /// Evicts about `bytes` at most. They must fit in `pinned()` with `most_extents()`.
  Slot allocate(std::uint64_t bytes, std::vector<Victim>& victims);
  /// Takes whatever is still free of a slot.
  void claim(const Slot& slot);
  /// The same for one that was claimed before, and overlapped a slot that has been freed since.
  void reclaim(const Slot& slot);
  void free(const Slot& slot);
  /// Those that became evictable first are evicted first.
  void set_evictable(const Slot& slot, std::uint64_t item);
  /// Undoes that, if the slot is evictable.
  void pin(const Slot& slot);

  /// The pool as it would be without its evictable slots.
  const Allocator& pinned() const { return pinned_; }
  std::size_t evictable_slots() const { return oldest_first_.size(); }
  std::uint64_t evictable_bytes() const { return pinned_.free_bytes() - all_.free_bytes(); }

 private:
  using Victims = std::list<Victim>;

  std::uint64_t evict(Victims::iterator which, std::vector<Victim>& victims);
  void evict_by_age(std::uint64_t length, std::vector<Victim>& victims);
  Slot choose_place(std::uint64_t length) const;

  bool can_scatter_;
  std::size_t scattered_extents_ = 0;
  Allocator all_;
  Allocator pinned_;
  Victims oldest_first_;
  /// By the end of each extent.
  std::map<std::uint64_t, std::pair<Range, Victims::iterator>> evictable_;
};

}  // namespace towline
