#include <algorithm>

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
