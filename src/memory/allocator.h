#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

#include "memory/slot.h"

namespace towline {

/// Knows the gaps of a pool. Each extent costs logarithmic time. Touches no memory.
class Allocator {
 public:
  static constexpr std::uint64_t kAlignment = 4096;
  static std::uint64_t rounded(std::uint64_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  explicit Allocator(std::uint64_t capacity);

  /// Room for `rounded(bytes)` in as few extents as can hold it, which ends in the gap that fits best. It is
  /// not yet claimed. So many bytes must be free, and more than none.
  Slot find(std::uint64_t bytes) const;
  /// Takes whatever is still free of the slot.
  void claim(const Slot& slot);
  /// All of the slot must be claimed.
  void free(const Slot& slot);

  std::uint64_t capacity() const { return capacity_; }
  std::uint64_t free_bytes() const { return free_; }
  std::uint64_t largest_gap() const { return by_length_.empty() ? 0 : by_length_.rbegin()->first; }
  /// The most bytes that so many extents could hold. It stops counting once it has `enough`.
  std::uint64_t room(std::size_t extents, std::uint64_t enough = ~std::uint64_t{0}) const;
  bool fits(std::uint64_t bytes, std::size_t extents) const {
    return bytes <= free_ && bytes <= room(extents, bytes);
  }
  /// The gap that holds `offset` or ends there. If there is none, an empty one at `offset`.
  Range gap_at(std::uint64_t offset) const;

 private:
  /// Makes a gap start elsewhere. It may be empty before, or after.
  void move_start(Range gap, std::uint64_t start);

  std::uint64_t capacity_;
  std::uint64_t free_ = 0;
  /// The length of each gap by its end, and its offset by its length.
  std::map<std::uint64_t, std::uint64_t> by_end_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_length_;
};

}  // namespace towline
