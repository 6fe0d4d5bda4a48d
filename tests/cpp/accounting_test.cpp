#include <algorithm>

#include "memory/allocator.h"
#include "memory/range_set.h"
#include "support.h"

namespace towline {
namespace {

Range take_any(Dice& dice, std::vector<Range>& ranges) {
  std::swap(ranges[dice.below(ranges.size())], ranges.back());
  const Range taken = ranges.back();
  ranges.pop_back();
  return taken;
}

TEST(Allocator, AgreesWithAMapOfPages) {
  constexpr std::uint64_t kPage = Allocator::kAlignment;
  std::vector<bool> taken(200);
  Allocator allocator(taken.size() * kPage);
  const auto mark = [&](Range range, bool value) {
    for (std::uint64_t page = range.offset / kPage; page < range.end() / kPage; ++page) {
      ASSERT_NE(taken.at(page), value);
      taken[page] = value;
    }
  };
  std::vector<Range> held;
  Dice dice(1);
  for (int step = 0; step < 5000; ++step) {
    std::uint64_t longest = 0;
    std::uint64_t run = 0;
    for (const bool page : taken) longest = std::max(longest, run = page ? 0 : run + kPage);
    ASSERT_EQ(allocator.largest_gap(), longest);
    ASSERT_EQ(allocator.used(),
              static_cast<std::uint64_t>(std::count(taken.begin(), taken.end(), true)) * kPage);

    if (!held.empty() && dice.below(2) == 0) {
      const Range range = take_any(dice, held);
      mark(range, false);
      allocator.free(range);
      continue;
    }
    const std::uint64_t bytes = 1 + dice.below(30 * kPage);
    const auto range = allocator.allocate(bytes);
    ASSERT_EQ(range.has_value(), bytes <= longest);
    if (range) mark(held.emplace_back(*range), true);
  }
}

TEST(RangeSet, CountsOverlappingRangesOnce) {
  std::vector<int> users(100);
  RangeSet set;
  std::vector<Range> held;
  Dice dice(2);
  for (int step = 0; step < 5000; ++step) {
    const bool adds = held.empty() || (held.size() < 6 && dice.below(2) == 0);
    const Range region =
        adds ? held.emplace_back(Range{dice.below(70), dice.below(30)}) : take_any(dice, held);
    adds ? set.add(region) : set.remove(region);
    for (std::uint64_t at = region.offset; at < region.end(); ++at) users[at] += adds ? 1 : -1;
    ASSERT_EQ(set.bytes(), users.size() - static_cast<std::size_t>(std::ranges::count(users, 0)));
    const std::uint64_t address = dice.below(users.size());
    ASSERT_EQ(set.covers({address, 1}), users[address] > 0);
  }
}

}  // namespace
}  // namespace towline
