#include "protocol/holders.h"

#include <algorithm>

namespace towline::protocol {
namespace {

constexpr std::size_t kReportedHolders = 16;

// Empty if nothing that holds the item has one.
const std::string& group_of(const State& state, const Item& item) {
  if (const Delivery* delivery = item.deliveries.front()) return delivery->tag.group;
  const Operation* user = state.ops.find(item.user);
  return user != nullptr && !user->tag.group.empty() ? user->tag.group : item.group;
}

struct Share {
  std::uint64_t items = 0;
  std::uint64_t pooled = 0;
  /// Of the caller's tensors, those that lie in the pool, which the group may hold as slots too.
  std::uint64_t lent = 0;
  std::uint64_t own = 0;
  Time since = kNever;
};

std::vector<GroupStats> largest_groups(const State& state) {
  std::unordered_map<std::string_view, Share> shares;
  for (const Item& item : state.items.held()) {
    const std::string& group = group_of(state, item);
    if (group.empty() || item.awaits_room()) continue;
    Share& share = shares[group];
    ++share.items;
    share.since = std::min(share.since, item.held_since);
    share.pooled += item.slot.length;
    if (item.kind != Item::Kind::kPooled) (item.lent.empty() ? share.own : share.lent) += item.layout.size();
  }
  std::vector<GroupStats> groups;
  groups.reserve(shares.size());
  for (const auto& [name, share] : shares) {
    groups.push_back({std::string(name), share.items, std::max(share.pooled, share.lent) + share.own,
                      Seconds(state.now - share.since).count()});
  }
  const auto end = groups.begin() + static_cast<std::ptrdiff_t>(std::min(groups.size(), kReportedHolders));
  std::ranges::partial_sort(groups, end, std::greater(), &GroupStats::bytes);
  groups.erase(end, groups.end());
  return groups;
}

}  // namespace

void report_holders(const State& state, Stats& stats) {
  for (auto& [id, holder] : state.items.largest_holders(kReportedHolders)) {
    if (const Item* item = state.items.find(id)) holder.group = group_of(state, *item);
    stats.pool_holders.push_back(std::move(holder));
  }
  stats.groups = largest_groups(state);
}

}  // namespace towline::protocol
