#include "transport/anchors.h"

#include <algorithm>
#include <set>

namespace towline {
namespace {

// Keeps a grant's windows small beside its segments.
constexpr std::size_t kLargestCover = 16384;

Cover in_order(Cover found) {
  std::ranges::sort(found, {}, [](const auto& anchor) { return anchor->addresses.offset; });
  Cover cover;
  for (auto& anchor : found) {
    if (cover.empty() || anchor->addresses.end() > cover.back()->addresses.end())
      cover.push_back(std::move(anchor));
  }
  return cover;
}

}  // namespace

wire::Reach reach_of(const Cover& cover, std::uint32_t rdma::Key::* which) {
  wire::Reach reach;
  for (const auto& anchor : cover) {
    const std::vector<std::uint8_t>& distances = anchor->enrolment.distances;
    reach.windows.push_back(anchor->enrolment.window(anchor->addresses, which));
    reach.distances.resize(distances.size());
    for (std::size_t nic = 0; nic < distances.size(); ++nic) {
      reach.distances[nic] = std::max(reach.distances[nic], distances[nic]);
    }
  }
  return reach;
}

void Anchors::add(Anchor anchor) {
  anchor.id = ++last_id_;
  longest_ = std::max(longest_, anchor.addresses.length);
  on_gpus_ += anchor.device != kHost ? 1 : 0;
  const std::uint64_t start = anchor.addresses.offset;
  by_start_.emplace(start, std::make_shared<const Anchor>(std::move(anchor)));
}

std::shared_ptr<const Anchor> Anchors::remove(Range addresses) {
  const auto [first, last] = by_start_.equal_range(addresses.offset);
  const auto found = std::find_if(first, last, [&](const auto& entry) {
    const Anchor& anchor = *entry.second;
    return anchor.addresses.length == addresses.length && !anchor.is_exposed && !anchor.memory;
  });
  return found == last ? nullptr : take(found);
}

std::shared_ptr<const Anchor> Anchors::remove_longest_exposed(std::uint64_t address) {
  const auto [first, last] = by_start_.equal_range(address);
  const auto size = [](const auto& entry) {
    return entry.second->is_exposed ? entry.second->addresses.length : 0;
  };
  const auto found = std::ranges::max_element(first, last, {}, size);
  return found == last || !found->second->is_exposed ? nullptr : take(found);
}

Cover Anchors::clear() {
  Cover all;
  while (!by_start_.empty()) all.push_back(take(by_start_.begin()));
  return all;
}

bool Anchors::contains(const Anchor& anchor) const {
  const auto [first, last] = by_start_.equal_range(anchor.addresses.offset);
  return std::any_of(first, last, [&](const auto& entry) { return entry.second.get() == &anchor; });
}

Cover Anchors::cover(const Layout& layout, Fits fits) const {
  Cover found;
  std::set<const Anchor*> seen;
  Range latest;
  for (const Range extent : layout.extents()) {
    for (Range rest = extent; !latest.contains(rest);) {
      const auto* anchor = find(rest, fits);
      if (anchor == nullptr || found.size() == kLargestCover) return {};
      if (seen.insert(anchor->get()).second) found.push_back(*anchor);
      latest = (*anchor)->addresses;
      if (latest.end() < rest.end()) rest = {latest.end(), rest.end() - latest.end()};
    }
  }
  return in_order(std::move(found));
}

// Pieces that were merged may span several regions, and so several kinds of memory.
std::shared_ptr<const Layout> Anchors::located(std::shared_ptr<const Layout> pieces) const {
  if (on_gpus_ == 0) return pieces;
  std::vector<Segment> segments;
  const std::shared_ptr<const Anchor>* latest = nullptr;
  for (Range rest : pieces->extents()) {
    while (rest.length > 0) {
      if (latest == nullptr || !(*latest)->addresses.contains(rest)) {
        latest = find(rest, [](const Anchor& anchor) { return anchor.is_exposed; });
      }
      if (latest == nullptr) return pieces;  // The protocol refuses memory that is not exposed.
      const std::uint64_t length = std::min(rest.length, (*latest)->addresses.end() - rest.offset);
      segments.push_back({rest.offset, length, {}, (*latest)->device});
      rest = {rest.offset + length, rest.length - length};
    }
  }
  return std::make_shared<Layout>(std::move(segments));
}

const std::shared_ptr<const Anchor>* Anchors::find(Range wanted, Fits fits) const {
  const std::shared_ptr<const Anchor>* best = nullptr;
  std::uint64_t reached = wanted.offset;
  for (auto at = std::make_reverse_iterator(by_start_.upper_bound(wanted.offset));
       at != by_start_.rend() && wanted.offset - at->first < longest_ && reached < wanted.end(); ++at) {
    if (at->second->addresses.end() <= reached || !fits(*at->second)) continue;
    best = &at->second;
    reached = at->second->addresses.end();
  }
  return best;
}

std::shared_ptr<const Anchor> Anchors::take(Table::const_iterator which) {
  on_gpus_ -= which->second->device != kHost ? 1 : 0;
  return std::move(by_start_.extract(which).mapped());
}

}  // namespace towline
