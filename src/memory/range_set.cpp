#include "memory/range_set.h"

#include <iterator>

namespace towline {

std::int64_t RangeSet::users_before(Steps::iterator step) {
  return step == users_from_.begin() ? 0 : std::prev(step)->second;
}

bool RangeSet::covers(Range range) const {
  auto step = users_from_.upper_bound(range.offset);
  if (step == users_from_.begin() || range.end() < range.offset) return false;
  // The last step has no users, so the walk stops there.
  for (--step; step->second > 0;) {
    if ((++step)->first >= range.end()) return true;
  }
  return false;
}

void RangeSet::change(Range region, std::int64_t by) {
  if (region.length == 0) return;
  const auto split = [this](std::uint64_t address) {
    return users_from_.try_emplace(address, users_before(users_from_.lower_bound(address))).first;
  };
  const auto first = split(region.offset);
  const auto last = split(region.end());
  for (auto step = first; step != last; ++step) {
    const std::uint64_t length = std::next(step)->first - step->first;
    if (step->second == 0) bytes_ += length;
    step->second += by;
    if (step->second == 0) bytes_ -= length;
  }
  for (const auto step : {first, last}) {
    if (step->second == users_before(step)) users_from_.erase(step);
  }
}

}  // namespace towline
