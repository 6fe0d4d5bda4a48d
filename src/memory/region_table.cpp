#include "memory/region_table.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "base/error.h"
#include "memory/cuda/backing.h"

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

void retire_exports(const MemoryRegion& region) {
  for (const auto& one : region.exports) one->is_retired = true;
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
  if (std::ranges::all_of(ranges, remove)) {
    std::ranges::for_each(removed, retire_exports);
    return removed;
  }
  for (MemoryRegion& region : removed) insert(std::move(region));
  fail(Code::kInvalidArgument, "a tensor to unregister is not registered");
}

MemoryRegion RegionTable::remove_exposed(std::uint64_t address, std::uint64_t length) {
  for (auto group = groups_.lower_bound({MemoryRegion::Kind::kRegistered, 0}); group != groups_.begin();) {
    Regions& regions = (--group)->second;
    const auto after = regions.upper_bound({address, length != 0 ? length : kHighest, kHighest});
    if (after == regions.begin()) continue;
    const Range found = std::prev(after)->second.addresses;
    if (found.offset != address || (length != 0 && found.length != length)) continue;
    MemoryRegion removed = take(group, std::prev(after));
    retire_exports(removed);
    return removed;
  }
  fail(Code::kNotFound, "no registered region starts at ", hex(address));
}

std::vector<MemoryRegion> RegionTable::clear() {
  std::vector<MemoryRegion> all;
  on_gpus_.clear();
  latest_ = {};
  for (auto& [group, regions] : std::exchange(groups_, {})) {
    for (auto& [key, region] : regions) {
      if (region.kind == MemoryRegion::Kind::kExposed) insert(region.outline());
      retire_exports(region);
      all.push_back(std::move(region));
    }
  }
  return all;
}

void RegionTable::renew(MemoryRegion& renewed) {
  const auto group = groups_.find({renewed.kind, bits_of(renewed.addresses.length)});
  if (group == groups_.end()) return;
  const auto found = group->second.find({renewed.addresses.offset, renewed.addresses.length, renewed.id});
  if (found == group->second.end()) return;
  MemoryRegion& region = found->second;
  retire_exports(region);
  std::swap(region.exports, renewed.exports);
  region.buffers = renewed.buffers;
  region.nics = renewed.nics;
}

std::vector<MemoryRegion> RegionTable::outlines(bool only_on_gpus) const {
  std::vector<MemoryRegion> all;
  if (only_on_gpus) {
    for (const auto& [id, region] : on_gpus_) all.push_back(region->outline());
    return all;
  }
  for (const auto& [group, regions] : groups_) {
    for (const auto& [key, region] : regions) all.push_back(region.outline());
  }
  return all;
}

std::vector<Range> RegionTable::all_exposed() const {
  std::vector<Range> all;
  all.reserve(exposed_.size());
  for (auto group = groups_.begin(); group != groups_.lower_bound({MemoryRegion::Kind::kRegistered, 0});
       ++group) {
    for (const auto& [key, region] : group->second) all.push_back(region.addresses);
  }
  return all;
}

bool RegionTable::has_one_that_starts_in(Range addresses) const {
  return std::ranges::any_of(groups_, [&](const auto& group) {
    const auto next = group.second.lower_bound({addresses.offset, 0, 0});
    return next != group.second.end() && next->second.addresses.offset < addresses.end();
  });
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
  if (on_gpus_.empty() || pieces.size() == 0) return std::nullopt;
  const MemoryRegion* latest = latest_[static_cast<std::size_t>(Right::kRead)];
  const auto visit_parts = [&](Range extent, const auto& visit) {
    return walk(extent, latest, exposed_for(Right::kRead), visit);
  };
  std::optional<int> device;
  bool is_mixed = false;
  const auto note_device = [&](const MemoryRegion& region, Range /*part*/) {
    is_mixed = is_mixed || device.value_or(region.device) != region.device;
    device = region.device;
  };
  if (!std::ranges::all_of(pieces.extents(), [&](Range extent) { return visit_parts(extent, note_device); }))
    return std::nullopt;
  if (!is_mixed) return device == kHost ? std::nullopt : std::optional(pieces.on_device(device.value()));
  std::vector<Segment> segments;
  pieces.visit({0, pieces.size()}, [&](const Layout::Placed& placed) {
    const std::size_t first = segments.size();
    visit_parts(placed.extent, [&](const MemoryRegion& region, Range part) {
      if (placed.strided == nullptr) return segments.push_back({part.offset, part.length, {}, region.device});
      if (segments.size() == first) segments.emplace_back(*placed.strided).device = region.device;
      if (segments.back().device != region.device)
        fail(Code::kInvalidArgument, "a row of pages lies in two kinds of memory: ", describe(placed.extent));
    });
  });
  return Layout(std::move(segments));
}

Coverage RegionTable::cover(const Layout& layout, bool for_mapping, Right right) const {
  const auto export_of = [&](const MemoryRegion& region) {
    return std::ranges::find_if(region.exports, [&](const auto& one) {
      return one->is_mapped() == for_mapping && one->allows(right);
    });
  };
  // Comparing the pages of a region takes long enough to be remembered.
  std::map<std::uint64_t, bool> verdicts;
  const auto fits = [&](const MemoryRegion& region) {
    const auto found = export_of(region);
    if (found == region.exports.end() || !(*found)->buffers) return found != region.exports.end();
    const auto [verdict, is_new] = verdicts.try_emplace(region.id);
    if (is_new) verdict->second = cuda::is_of_same_pages(**found, layout);
    return verdict->second;
  };
  std::map<std::pair<std::uint64_t, std::uint64_t>, const MemoryRegion*> found;
  const MemoryRegion* noted = nullptr;
  const auto note = [&](const MemoryRegion& region, Range /*part*/) {
    if (std::exchange(noted, &region) != &region) found[{region.addresses.offset, region.id}] = &region;
  };
  Coverage coverage;
  const MemoryRegion* latest = nullptr;
  // Each kind of memory has its own NICs.
  int device = kHost;
  layout.visit({0, layout.size()}, [&](const Layout::Placed& placed) {
    const bool is_covered = found.size() <= kMostExports && walk(placed.extent, latest, fits, note);
    coverage.stretches.add(placed.payload.length, is_covered ? Reach::kDirect : Reach::kStaged,
                           std::exchange(device, placed.device) != placed.device);
  });
  if (coverage.stretches.list.size() > Stretches::kMost) return {{}, {{{layout.size(), Reach::kStaged}}}};
  if (!coverage.stretches.has(Reach::kDirect)) return coverage;
  for (const auto& [key, region] : found) {
    if (coverage.exports.empty() || region->addresses.end() > coverage.exports.back()->addresses.end())
      coverage.exports.push_back(*export_of(*region));
  }
  return coverage;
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
  if (added.kind == MemoryRegion::Kind::kExposed) exposed_.emplace(added.id, addresses.offset);
  if (added.device != kHost) on_gpus_.emplace(added.id, &added);
  return added;
}

MemoryRegion RegionTable::take(Groups::iterator group, Regions::iterator which) {
  MemoryRegion region = std::move(group->second.extract(which).mapped());
  if (group->second.empty()) groups_.erase(group);
  exposed_.erase(region.id);
  on_gpus_.erase(region.id);
  latest_ = {};
  return region;
}

}  // namespace towline
