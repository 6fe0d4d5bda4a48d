#include "protocol/regions.h"

#include <algorithm>
#include <limits>

#include "base/safeguard.h"

namespace towline::protocol {

void Regions::expose(const std::vector<Region>& regions) {
  for (const auto& [range, writable, device] : regions) {
    exposed_.emplace(std::pair(range.offset, range.length), Exposed{writable, next_turn_++});
    readable_.add(range);
    if (writable) writable_.add(range);
  }
}

// Of several regions at one address the longest goes, as its owner may be about to free it.
std::vector<OpId> Regions::withdraw(OpId op, std::uint64_t address) {
  const auto after = exposed_.upper_bound({address, std::numeric_limits<std::uint64_t>::max()});
  if (after == exposed_.begin() || std::prev(after)->first.first != address) {
    fail(Code::kNotFound, "no registered region starts at ", hex(address));
  }
  const auto found = std::prev(after);
  const Range range{address, found->first.second};
  readable_.remove(range);
  if (found->second.writable) writable_.remove(range);
  exposed_.erase(found);

  std::vector<OpId> stranded;
  for (const auto& [id, user] : users_) {
    if (gap(user, range) != nullptr && !TOWLINE_WITHOUT(waiting_for_region_users)) stranded.push_back(id);
  }
  fences_.emplace(op, std::set(stranded.begin(), stranded.end()));
  timers_.set(op, context_.now + kFenceTimeout);
  if (stranded.empty()) end_fence(op, std::nullopt);
  return stranded;
}

void Regions::use(OpId op, std::shared_ptr<const Layout> layout, Access access, std::string_view whose) {
  User user{std::move(layout), access};
  if (!TOWLINE_WITHOUT(exposure_check))
    if (const Range* outside = gap(user, {0, std::numeric_limits<std::uint64_t>::max()})) {
      fail(Code::kInvalidArgument, describe(*outside), " of ", whose,
           readable_.covers(*outside) ? " are read-only" : " are not all in registered memory");
    }
  users_.emplace(op, std::move(user));
}

void Regions::release(OpId op) {
  if (users_.erase(op) == 0) return;
  for (const OpId fence : keys_of(fences_)) {
    std::set<OpId>& awaited = fences_.at(fence);
    if (awaited.erase(op) > 0 && awaited.empty()) end_fence(fence, std::nullopt);
  }
}

void Regions::tick() {
  while (const auto op = timers_.pop(context_.now)) {
    end_fence(*op, Error(Code::kUnfenced, "a thread is stuck in the region; do not free or reuse it"));
  }
}

std::uint64_t Regions::oldest() const {
  const auto found = std::ranges::min_element(exposed_, {}, [](const auto& one) { return one.second.turn; });
  return found == exposed_.end() ? 0 : found->first.first;
}

const Range* Regions::gap(const User& user, Range within) const {
  const Registry& open = user.access == Access::kWrite ? writable_ : readable_;
  const std::vector<Range>& extents = user.layout->extents();
  Range known;  // Most pieces lie in the same region as the one before.
  const auto found = std::ranges::find_if(extents, [&](Range extent) {
    if (extent.offset >= within.end() || within.offset >= extent.end() || known.contains(extent))
      return false;
    known = open.stretch_at(extent.offset);
    return !known.contains(extent) && !open.covers(extent);
  });
  return found == extents.end() ? nullptr : &*found;
}

void Regions::end_fence(OpId op, Outcome outcome) {
  fences_.erase(op);
  timers_.clear(op);
  context_.finish(op, std::move(outcome));
}

}  // namespace towline::protocol
