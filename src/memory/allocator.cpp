#include "memory/allocator.h"

namespace towline {

Allocator::Allocator(std::uint64_t capacity) : capacity_(rounded(capacity)) { move_start({capacity_, 0}, 0); }

Slot Allocator::find(std::uint64_t bytes) const {
  const std::uint64_t length = rounded(bytes);
  std::uint64_t left = length;
  std::vector<Range> extents;
  for (auto gap = by_length_.rbegin(); gap->first < left; left -= (gap++)->first) {
    extents.push_back({gap->second, gap->first});
  }
  const Range last{by_length_.lower_bound({left, 0})->second, left};
  if (extents.empty()) return {.length = length, .first = last};
  extents.push_back(last);
  return {0, length, extents.front(), std::make_shared<Slot::Scattered>(extents)};
}

void Allocator::claim(const Slot& slot) {
  for (const Range extent : slot.extents()) {
    for (std::uint64_t at = extent.offset; at < extent.end();) {
      const auto next = by_end_.upper_bound(at);
      if (next == by_end_.end() || next->first - next->second >= extent.end()) break;
      const Range gap{next->first - next->second, next->second};
      move_start(gap, std::min(gap.end(), extent.end()));
      if (gap.offset < at) move_start({at, 0}, gap.offset);
      at = gap.end();
    }
  }
}

void Allocator::free(const Slot& slot) {
  for (const Range extent : slot.extents()) {
    const Range before = gap_at(extent.offset);
    move_start(before, before.end());
    move_start(gap_at(extent.end()), before.offset);
  }
}

std::uint64_t Allocator::room(std::size_t extents, std::uint64_t enough) const {
  if (by_length_.size() <= extents) return free_;
  std::uint64_t bytes = 0;
  for (auto gap = by_length_.rbegin(); extents > 0 && bytes < enough; --extents) bytes += (gap++)->first;
  return bytes;
}

Range Allocator::gap_at(std::uint64_t offset) const {
  const auto next = by_end_.lower_bound(offset);
  if (next == by_end_.end() || next->first - next->second > offset) return {offset, 0};
  return {next->first - next->second, next->second};
}

// A gap that stays keeps its nodes, so the usual claim and release allocate nothing.
void Allocator::move_start(Range gap, std::uint64_t start) {
  const std::uint64_t length = gap.end() - start;
  if (length == gap.length) return;
  free_ += length - gap.length;
  if (gap.length == 0) {
    by_end_.emplace(gap.end(), length);
    by_length_.emplace(length, start);
    return;
  }
  auto node = by_length_.extract({gap.length, gap.offset});
  if (length == 0) {
    by_end_.erase(gap.end());
    return;
  }
  by_end_[gap.end()] = length;
  node.value() = {length, start};
  by_length_.insert(std::move(node));
}

}  // namespace towline
