#include "memory/region_table.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "base/error.h"

namespace towline {
namespace {

constexpr std::uint64_t kHighest = std::numeric_limits<std::uint64_t>::max();
// Keeps a grant's keys small beside its segments.
constexpr std::size_t kMostExports = 16384;

int bits_of(std::uint64_t length) { return static_cast<int>(std::bit_width(length)); }

auto exposed_for(Right right) {
  return [right](const MemoryRegion& region) {
    return region.kind == MemoryRegion::Kind::kExposed && (right == Right::kRead || region.writable);
  };
}

std::uint64_t bytes_in_union(std::vector<Range>& ranges) {
  std::ranges::sort(ranges, {}, &Range::offset);
  std::uint64_t bytes = 0;
  std::uint64_t reached = 0;
  for (const Range range : ranges) {
    if (range.end() <= reached) continue;
    bytes += range.end() - std::max(reached, range.offset);
    reached = range.end();
  }
  return bytes;
}

}  // namespace

std::uint64_t HeldMemory::bytes() && {
  for (const Layout& layout : layouts) {
    for (const Range extent : layout.extents()) {
      if (!pool.contains(extent)) registered.push_back(extent);
    }
  }
  return bytes_in_union(exposed) + bytes_in_union(registered);
}

template <class Fits>
const MemoryRegion* RegionTable::find(Range wanted, const Fits& fits) const {
  const MemoryRegion* best = nullptr;
  std::uint64_t reached = wanted.offset;
  for (const auto& [group, regions] : groups_) {
    for (auto at = regions.upper_bound({wanted.offset, kHighest, kHighest}); at != regions.begin();) {
      const MemoryRegion& region = (--at)->second;
      if (bits_of(wanted.offset - region.addresses.offset) > group.second) break;
      if (region.addresses.end() <= reached || !fits(region)) continue;
      if (region.addresses.contains(wanted)) return &region;
      best = &region;
      reached = region.addresses.end();
    }
  }
  return best;
}

template <class Fits, class Visit>
bool RegionTable::walk(Range range, const MemoryRegion*& latest, const Fits& fits, const Visit& visit) const {
  while (range.length > 0) {
    if (latest == nullptr || !latest->addresses.contains(range)) latest = find(range, fits);
    if (latest == nullptr) return false;
    const Range part{range.offset, std::min(range.length, latest->addresses.end() - range.offset)};
    visit(*latest, part);
    range = {part.end(), range.length - part.length};
  }
  return true;
}

const MemoryRegion& RegionTable::add(MemoryRegion region) {
  region.id = ++last_id_;
  for (const auto& one : region.exports) one->id = region.id;
  return insert(std::move(region));
}

std::vector<MemoryRegion> RegionTable::remove_registered(std::span<const Range> ranges) {
  std::vector<MemoryRegion> removed;
  removed.reserve(ranges.size());
  const auto remove = [&](Range range) {
    const auto group = groups_.find({MemoryRegion::Kind::kRegistered, bits_of(range.length)});
    if (group == groups_.end()) return false;
    const auto found = group->second.lower_bound({range.offset, range.length, 0});
    if (found == group->second.end() || !range.contains(found->second.addresses) ||
        found->second.addresses.length != range.length) {
      return false;
    }
    removed.push_back(take(group, found));
    return true;
  };
  if (std::ranges::all_of(ranges, remove)) return removed;
  for (MemoryRegion& region : removed) insert(std::move(region));
  fail(Code::kInvalidArgument, "a tensor to unregister is not registered");
}

MemoryRegion RegionTable::remove_exposed(std::uint64_t address) {
  for (auto group = groups_.lower_bound({MemoryRegion::Kind::kRegistered, 0}); group != groups_.begin();) {
    Regions& regions = (--group)->second;
    const auto after = regions.upper_bound({address, kHighest, kHighest});
    if (after != regions.begin() && std::prev(after)->second.addresses.offset == address)
      return take(group, std::prev(after));
  }
  fail(Code::kNotFound, "no registered region starts at ", hex(address));
}

std::vector<MemoryRegion> RegionTable::clear() {
  std::vector<MemoryRegion> all;
  exposed_on_gpus_ = 0;
  latest_ = {};
  for (auto& [group, regions] : std::exchange(groups_, {})) {
    for (auto& [key, region] : regions) {
      if (region.kind == MemoryRegion::Kind::kExposed)
        insert({region.addresses, region.writable, region.device, region.kind, nullptr, {}, region.id});
      all.push_back(std::move(region));
    }
  }
  return all;
}

bool RegionTable::search_exposed(Range range, Right right) const {
  return walk(range, latest_[static_cast<std::size_t>(right)], exposed_for(right),
              [](const MemoryRegion& /*region*/, Range /*part*/) {});
}

void RegionTable::check_exposed(const Layout& pieces, Right right, std::string_view whose) const {
  if (pieces.extents().size() > 1 && is_exposed(pieces.bounds(), right)) return;
  for (const Range piece : pieces.extents()) {
    if (is_exposed(piece, right)) continue;
    fail(Code::kInvalidArgument, Reason::kNotRegistered, describe(piece), " of ", whose,
         is_exposed(piece, Right::kRead) ? " are read-only" : " are not all in registered memory");
  }
}

bool RegionTable::is_stranded(const Layout& pieces, Right right, Range removed) const {
  if (pieces.bounds().offset >= removed.end() || removed.offset >= pieces.bounds().end()) return false;
  return std::ranges::any_of(pieces.extents(), [&](Range piece) {
    return piece.offset < removed.end() && removed.offset < piece.end() && !is_exposed(piece, right);
  });
}

// Pieces that were merged may span several regions, and so several kinds of memory.
std::optional<Layout> RegionTable::located(const Layout& pieces) const {
  if (exposed_on_gpus_ == 0) return std::nullopt;
  std::vector<Segment> segments;
  const auto add_segment = [&](const MemoryRegion& region, Range part) {
    segments.push_back({part.offset, part.length, {}, region.device});
  };
  const MemoryRegion* latest = latest_[static_cast<std::size_t>(Right::kRead)];
  for (const Range piece : pieces.extents()) {
    if (!walk(piece, latest, exposed_for(Right::kRead), add_segment)) return std::nullopt;
  }
  return Layout(std::move(segments));
}

ExportSet RegionTable::exports(const Layout& layout, Export::Kind kind, Right right) const {
  const auto export_of = [&](const MemoryRegion& region) {
    return std::ranges::find_if(region.exports, [&](const auto& one) {
      return one->kind == kind && (right == Right::kRead ? !one->bytes.empty() : one->is_writable);
    });
  };
  const auto fits = [&](const MemoryRegion& region) { return export_of(region) != region.exports.end(); };
  std::map<std::pair<std::uint64_t, std::uint64_t>, const MemoryRegion*> found;
  const MemoryRegion* noted = nullptr;
  const auto note = [&](const MemoryRegion& region, Range /*part*/) {
    if (std::exchange(noted, &region) != &region) found[{region.addresses.offset, region.id}] = &region;
  };
  const MemoryRegion* latest = nullptr;
  for (const Range extent : layout.extents()) {
    if (!walk(extent, latest, fits, note) || found.size() > kMostExports) return {};
  }
  ExportSet set;
  for (const auto& [key, region] : found) {
    if (set.empty() || region->addresses.end() > set.back()->addresses.end())
      set.push_back(*export_of(*region));
  }
  return set;
}

bool RegionTable::contains(const Export& one) const {
  return std::ranges::any_of(groups_, [&](const auto& group) {
    return group.second.contains({one.addresses.offset, one.addresses.length, one.id});
  });
}

HeldMemory RegionTable::held() const {
  HeldMemory held;
  for (const auto& [group, regions] : groups_) {
    for (const auto& [key, region] : regions) {
      if (region.kind == MemoryRegion::Kind::kPool) held.pool = region.addresses;
      if (region.kind == MemoryRegion::Kind::kExposed) held.exposed.push_back(region.addresses);
      if (region.kind == MemoryRegion::Kind::kRegistered) held.registered.push_back(region.addresses);
    }
  }
  return held;
}

const MemoryRegion& RegionTable::insert(MemoryRegion region) {
  const Range addresses = region.addresses;
  const Regions::key_type key{addresses.offset, addresses.length, region.id};
  Regions& group = groups_[{region.kind, bits_of(addresses.length)}];
  const MemoryRegion& added = group.emplace(key, std::move(region)).first->second;
  if (added.kind == MemoryRegion::Kind::kExposed) {
    exposed_on_gpus_ += added.device != kHost ? 1 : 0;
    exposed_.emplace(added.id, addresses.offset);
  }
  return added;
}

MemoryRegion RegionTable::take(Groups::iterator group, Regions::iterator which) {
  MemoryRegion region = std::move(group->second.extract(which).mapped());
  if (group->second.empty()) groups_.erase(group);
  if (exposed_.erase(region.id) > 0 && region.device != kHost) --exposed_on_gpus_;
  latest_ = {};
  return region;
}

}  // namespace towline
