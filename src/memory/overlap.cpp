#include "memory/overlap.h"

#include <deque>
#include <tuple>

#include "memory/page_lists.h"
#include "memory/tensor.h"

namespace towline {
namespace {

// A search visits each cache whose tensors it meets. Where many lie on top of each other, the pages of
// further ones are indexed one by one.
constexpr std::size_t kFewCaches = 8;
constexpr std::size_t kMostVisits = 64;

std::uint64_t magnitude(std::int64_t stride) {
  return stride < 0 ? -static_cast<std::uint64_t>(stride) : static_cast<std::uint64_t>(stride);
}

// All of it, if it names no pages.
Comb first_page_of(const Tensor& tensor) {
  auto low = reinterpret_cast<std::uint64_t>(tensor.data);
  const std::vector<std::int64_t> strides = strides_of(tensor);
  std::vector<Step> steps;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (tensor.pages && axis == paged_axis(tensor)) continue;
    steps.push_back({magnitude(strides[axis]), static_cast<std::uint64_t>(tensor.shape[axis])});
    if (strides[axis] < 0) low -= steps.back().span();
  }
  return {low, Pattern::of(tensor.dtype.size(), std::move(steps))};
}

using PageBounds = std::pair<std::int64_t, std::int64_t>;

// The first and the last of all its pages. If those would lie outside any memory, of the pages that it names.
PageBounds page_bounds(const Tensor& tensor, const Comb& first_page, std::int64_t stride) {
  const std::int64_t last = tensor.shape[paged_axis(tensor)] - 1;
  std::int64_t span = 0;
  std::uint64_t address = 0;
  if (!__builtin_mul_overflow(stride, last, &span) &&
      !__builtin_add_overflow(first_page.low, span, &address) &&
      !__builtin_add_overflow(address, first_page.pattern.extent(), &address)) {
    return {0, last};
  }
  return {std::ranges::min(*tensor.pages), std::ranges::max(*tensor.pages)};
}

// With all its pages, and not only those that are named.
Pattern whole_of(const Comb& comb, Step pages) {
  std::vector<Step> steps = comb.pattern.steps;
  steps.push_back(pages);
  return Pattern::of(comb.pattern.run, std::move(steps));
}

bool lie_apart(const Footprint::Geometry& geometry) {
  CombIndex<bool> earlier;
  std::vector<CombIndex<bool>::Place> places;
  for (const Comb& comb : geometry.combs) {
    const Comb whole{comb.low, whole_of(comb, geometry.pages)};
    if (earlier.any(whole.low, whole.pattern, std::identity())) return false;
    earlier.insert(whole, true, places);
  }
  return true;
}

}  // namespace

const std::vector<std::uint64_t>& PageOffsets::sorted() {
  if (!pages_ || !sorted_.empty()) return sorted_;
  sorted_.reserve(pages_->size());
  for (const std::int64_t page : *pages_)
    sorted_.push_back(static_cast<std::uint64_t>(stride_) * (page - lowest_));
  std::ranges::sort(sorted_);
  return sorted_;
}

std::vector<Footprint> footprints_of(const std::vector<Tensor>& tensors, const Ties& ties) {
  std::vector<Footprint> footprints;
  PageLists lists;
  std::map<std::tuple<const PageLists::List*, std::int64_t, std::int64_t, std::int64_t>, std::size_t> groups;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Tensor& tensor = tensors[index];
    if (!is_first_name(ties, index) || tensor.nbytes() == 0) continue;
    Comb comb = first_page_of(tensor);
    const std::int64_t stride = tensor.pages ? strides_of(tensor)[paged_axis(tensor)] : 0;
    const auto [first, last] = tensor.pages ? page_bounds(tensor, comb, stride) : PageBounds{};
    const std::int64_t lowest = stride < 0 ? last : first;
    comb.low += static_cast<std::uint64_t>(stride) * lowest;

    const auto [group, is_new] =
        groups.try_emplace({lists.first_equal(tensor), stride, first, last}, footprints.size());
    if (is_new)
      footprints.push_back({{{}, {magnitude(stride), static_cast<std::uint64_t>(last - first + 1)}}});
    Footprint& footprint = footprints[group->second];
    footprint.geometry.combs.push_back(std::move(comb));
    footprint.tensors.push_back(index);
    if (is_new) footprint.offsets = {tensor.pages, stride, lowest};
  }
  return footprints;
}

void OverlapIndex::add(Footprint& footprint, Entry& entry) {
  const std::vector<std::uint64_t>& offsets = footprint.offsets.sorted();
  const auto& [combs, pages] = footprint.geometry;
  if (offsets.empty() || (!caches_.contains(footprint.geometry) && is_crowded(footprint.geometry))) {
    for (std::size_t index = 0; index < combs.size(); ++index) {
      const Member member{&footprint, nullptr, index};
      if (offsets.empty()) combs_.insert(combs[index], member, entry.places);
      for (const std::uint64_t offset : offsets) {
        combs_.insert({combs[index].low + offset, combs[index].pattern}, member, entry.places);
      }
    }
    return;
  }
  entry.pages.reserve(offsets.size());
  const auto [known, is_new] = caches_.try_emplace(footprint.geometry);
  Cache& cache = known->second;
  if (is_new) {
    cache.geometry = &known->first;
    cache.is_apart = lie_apart(footprint.geometry);
    cache.searched.resize(combs.size());
    for (std::size_t index = 0; index < combs.size(); ++index) {
      combs_.insert({combs[index].low, whole_of(combs[index], pages)}, {nullptr, &cache, index},
                    cache.places);
    }
  }
  for (const std::uint64_t offset : offsets) {
    entry.pages.push_back(cache.users.emplace(offset, &footprint));
    entry.cache = &cache;
  }
}

void OverlapIndex::remove(const Entry& entry) {
  for (const auto& place : entry.places) combs_.erase(place);
  for (const auto page : entry.pages) entry.cache->users.erase(page);
  if (entry.cache == nullptr || !entry.cache->users.empty()) return;
  for (const auto& place : entry.cache->places) combs_.erase(place);
  caches_.erase(caches_.find(*entry.cache->geometry));
}

bool OverlapIndex::is_crowded(const Footprint::Geometry& geometry) const {
  return caches_.size() > kFewCaches && std::ranges::any_of(geometry.combs, [&](const Comb& comb) {
           std::size_t visits = 0;
           return combs_.any(comb.low, whole_of(comb, geometry.pages),
                             [&](const Member& /*any*/) { return ++visits > kMostVisits; });
         });
}

std::optional<OverlapIndex::Hit> OverlapIndex::find(Footprint& footprint) {
  if (combs_.empty()) return std::nullopt;
  const std::vector<std::uint64_t>& offsets = footprint.offsets.sorted();
  const auto known = offsets.empty() ? caches_.end() : caches_.find(footprint.geometry);
  const Cache* own = known != caches_.end() && known->second.is_apart ? &known->second : nullptr;
  for (std::size_t page = 0; own != nullptr && page < offsets.size(); ++page) {
    const auto user = own->users.find(offsets[page]);
    if (user != own->users.end()) return Hit{footprint.tensors[0], user->second, user->second->tensors[0]};
  }

  const auto is_other = [own](const Member& member) { return own == nullptr || member.cache != own; };
  for (std::size_t index = 0; index < footprint.tensors.size(); ++index) {
    const Comb& comb = footprint.geometry.combs[index];
    std::optional<Hit> hit;
    if (offsets.empty()) {
      hit = find(comb.low, comb.pattern);
    } else if (combs_.any(comb.low, whole_of(comb, footprint.geometry.pages), is_other)) {
      for (std::size_t page = 0; !hit && page < offsets.size(); ++page) {
        hit = search(comb.low + offsets[page], comb.pattern, own);
      }
    }
    if (hit) return Hit{footprint.tensors[index], hit->other, hit->other_tensor};
  }
  return std::nullopt;
}

std::optional<OverlapIndex::Hit> OverlapIndex::search(std::uint64_t low, const Pattern& pattern,
                                                      const Cache* skipped) {
  std::optional<Hit> hit;
  ++searches_;
  combs_.any(low, pattern, [&](const Member& member) {
    const auto accept = [&](const Footprint* other) {
      hit = Hit{0, other, other->tensors[member.comb]};
      return true;
    };
    Cache* cache = member.cache;
    if (cache == nullptr) return accept(member.footprint);
    if (cache == skipped || std::exchange(cache->searched[member.comb], searches_) == searches_) return false;
    const Comb& lowest = cache->geometry->combs[member.comb];
    return Collisions(low, pattern, lowest.pattern, lowest.low).any(cache->users, accept);
  });
  return hit;
}

std::optional<std::pair<std::size_t, std::size_t>> find_overlap(const std::vector<Tensor>& tensors) {
  // No two tensors of a part can meet. Each part is indexed only when another follows.
  std::deque<Footprint> parts;
  OverlapIndex earlier;
  std::optional<OverlapIndex::Hit> hit;
  const auto check = [&](Footprint part) {
    if (OverlapIndex::Entry unused; !parts.empty()) earlier.add(parts.back(), unused);
    hit = earlier.find(parts.emplace_back(std::move(part)));
  };
  for (const Footprint& group : footprints_of(tensors, ties_of(tensors))) {
    const bool is_one_part = lie_apart(group.geometry);
    if (is_one_part) check(group);
    for (std::size_t index = 0; !is_one_part && !hit && index < group.tensors.size(); ++index) {
      check({{{group.geometry.combs[index]}, group.geometry.pages}, {group.tensors[index]}, group.offsets});
    }
    if (hit) return std::minmax(hit->tensor, hit->other_tensor);
  }
  return std::nullopt;
}

}  // namespace towline
