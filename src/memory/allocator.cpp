#include "memory/allocator.h"

namespace towline {

Allocator::Allocator(std::uint64_t capacity) : capacity_(rounded(capacity)) { add_gap({0, capacity_}); }

std::optional<Range> Allocator::allocate(std::uint64_t bytes) {
  const std::uint64_t length = rounded(bytes);
  const auto fit = by_length_.lower_bound({length, 0});
  if (fit == by_length_.end()) return std::nullopt;
  const Range range{fit->second, length};
  claim(range);
  return range;
}

void Allocator::claim(Range range) {
  const Range gap = take_gap(std::prev(by_offset_.upper_bound(range.offset))->first);
  add_gap({gap.offset, range.offset - gap.offset});
  add_gap({range.end(), gap.end() - range.end()});
  used_ += range.length;
}

void Allocator::free(Range range) {
  used_ -= range.length;
  if (by_offset_.contains(range.end())) range.length += take_gap(range.end()).length;
  if (auto before = by_offset_.lower_bound(range.offset); before != by_offset_.begin()) {
    --before;
    if (before->first + before->second == range.offset) {
      const Range gap = take_gap(before->first);
      range = {gap.offset, gap.length + range.length};
    }
  }
  add_gap(range);
}

void Allocator::add_gap(Range gap) {
  if (gap.length == 0) return;
  by_offset_.emplace(gap.offset, gap.length);
  by_length_.emplace(gap.length, gap.offset);
}

Range Allocator::take_gap(std::uint64_t offset) {
  const std::uint64_t length = by_offset_.extract(offset).mapped();
  by_length_.erase({length, offset});
  return {offset, length};
}

}  // namespace towline
