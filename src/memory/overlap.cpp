#include "memory/overlap.h"

#include <algorithm>
#include <array>
#include <map>
#include <queue>
#include <span>

namespace towline {
namespace {

// Each fold takes one axis off some segments. Past this many, the runs are compared.
constexpr int kMostFolds = 8;
// The segments of a layout share the first number of covering ranges, and each has at least the second.
constexpr std::uint64_t kMostRanges = 256;
constexpr std::uint64_t kRangesOfAnySegment = 4;

// An axis whose places rise, each beyond all that lies inside the one before.
struct RisingAxis {
  std::uint64_t stride;
  std::uint64_t count;
  const Positions* list;
  bool is_reversed;
  // From the first byte of its first place to the last byte of its last.
  std::uint64_t extent = 0;
};

// A segment's bytes in the order of their addresses.
struct Comb {
  std::uint64_t low;
  std::uint64_t run;
  std::vector<RisingAxis> axes;  // The innermost is first.
  std::size_t segment;
  std::size_t side;
};

Comb comb_of(const Layout& layout, std::size_t index, std::size_t side) {
  const Segment& segment = layout.segments()[index];
  std::vector<RisingAxis> axes;
  for (const Axis& axis : segment.axes) {
    const auto stride = static_cast<std::uint64_t>(axis.stride);
    axes.push_back({axis.stride < 0 ? -stride : stride, axis.count, axis.list.get(), axis.stride < 0});
  }
  std::ranges::sort(axes, {}, &RisingAxis::stride);
  Comb comb{layout.extents()[index].offset, segment.run, {}, index, side};
  std::uint64_t inside = segment.run;
  for (RisingAxis axis : axes) {
    const std::uint64_t steps =
        axis.list != nullptr ? axis.list->highest - axis.list->lowest : axis.count - 1;
    if (axis.stride == 0 || steps == 0) continue;
    axis.extent = inside + steps * axis.stride;
    if (axis.stride >= inside) {
      comb.axes.push_back(axis);
    } else {
      comb.axes.clear();
      comb.run = axis.extent;
    }
    inside = axis.extent;
  }
  return comb;
}

// Where a comb lies within one row, once the axes beyond the first `depth` have been folded away.
struct Folded {
  const Comb* comb;
  std::uint64_t low;
  std::size_t depth;

  std::uint64_t stride() const { return depth == 0 ? 0 : comb->axes[depth - 1].stride; }
  std::uint64_t end() const { return low + (depth == 0 ? comb->run : comb->axes[depth - 1].extent); }
};

// Lays all rows of the widest stride on top of each other. What lies apart then did so before. False, with
// nothing changed, if a comb would cross the end of the row.
bool fold_rows(std::span<Folded> group) {
  const std::uint64_t row = std::ranges::max(group, {}, &Folded::stride).stride();
  if (row == 0) return false;
  const auto folded = [row, origin = group.front().low](const Folded& one) {
    return Folded{one.comb, (one.low - origin) % row, one.depth - (one.stride() == row ? 1 : 0)};
  };
  if (std::ranges::any_of(group, [&](const Folded& one) { return folded(one).end() > row; })) return false;
  std::ranges::transform(group, group.begin(), folded);
  return true;
}

class OverlapSearch {
 public:
  // With two sides, only combs of different sides count.
  OverlapSearch(std::vector<Comb> combs, bool has_two_sides)
      : combs_(std::move(combs)), has_two_sides_(has_two_sides) {}

  std::optional<Overlap> run() {
    std::vector<Folded> all;
    all.reserve(combs_.size());
    for (const Comb& comb : combs_) all.push_back({&comb, comb.low, comb.axes.size()});
    return split(all, 0);
  }

 private:
  // The runs of one comb, in rising order.
  struct Walk {
    const Comb* comb;
    std::vector<const std::vector<std::uint32_t>*> lists;
    std::vector<std::uint64_t> places;

    std::optional<std::uint64_t> advance(std::uint64_t address) {
      for (std::size_t index = 0; index < places.size(); ++index) {
        const auto* list = lists[index];
        const auto offset = [&] {
          return comb->axes[index].stride * (list != nullptr ? (*list)[places[index]] : places[index]);
        };
        address -= offset();
        if (++places[index] < (list != nullptr ? list->size() : comb->axes[index].count)) {
          return address + offset();
        }
        places[index] = 0;
      }
      return std::nullopt;
    }
  };

  // Examines each group whose extents meet.
  std::optional<Overlap> split(std::span<Folded> all, int folds) {  // NOLINT(misc-no-recursion)
    std::ranges::sort(all, {}, &Folded::low);
    while (!all.empty()) {
      std::size_t count = 1;
      bool is_mixed = false;
      for (std::uint64_t end = all[0].end(); count < all.size() && all[count].low < end; ++count) {
        end = std::max(end, all[count].end());
        is_mixed = is_mixed || !has_two_sides_ || all[count].comb->side != all[0].comb->side;
      }
      const std::span<Folded> group = all.first(count);
      all = all.subspan(count);
      if (!is_mixed) continue;
      const auto found = folds < kMostFolds && fold_rows(group) ? split(group, folds + 1) : merge_runs(group);
      if (found) return found;
    }
    return std::nullopt;
  }

  std::optional<Overlap> merge_runs(std::span<const Folded> group) {
    using Next = std::pair<std::uint64_t, std::size_t>;
    std::priority_queue<Next, std::vector<Next>, std::greater<>> next;
    std::vector<Walk> walks;
    for (const Folded& one : group) {
      next.emplace(one.comb->low, walks.size());
      Walk& walk = walks.emplace_back(Walk{one.comb, {}, std::vector<std::uint64_t>(one.comb->axes.size())});
      for (const RisingAxis& axis : one.comb->axes) walk.lists.push_back(rising_list(axis));
    }
    struct Furthest {
      std::uint64_t end = 0;
      std::size_t segment = 0;
    };
    for (std::array<Furthest, 2> furthest; !next.empty();) {
      const auto [address, index] = next.top();
      next.pop();
      const Comb& comb = *walks[index].comb;
      if (const Furthest other = furthest.at(has_two_sides_ ? 1 - comb.side : 0); address < other.end) {
        const bool comes_first = has_two_sides_ ? comb.side == 0 : comb.segment < other.segment;
        return comes_first ? Overlap{comb.segment, other.segment} : Overlap{other.segment, comb.segment};
      }
      Furthest& own = furthest.at(comb.side);
      if (address + comb.run > own.end) own = {address + comb.run, comb.segment};
      if (const auto later = walks[index].advance(address)) next.emplace(*later, index);
    }
    return std::nullopt;
  }

  // The axis's positions, each once, counted from the one with the lowest address.
  const std::vector<std::uint32_t>* rising_list(const RisingAxis& axis) {
    if (axis.list == nullptr) return nullptr;
    std::vector<std::uint32_t>& rising = lists_[{axis.list, axis.is_reversed}];
    if (!rising.empty()) return &rising;
    for (const std::uint32_t value : axis.list->values) {
      rising.push_back(axis.is_reversed ? axis.list->highest - value : value - axis.list->lowest);
    }
    std::ranges::sort(rising);
    rising.erase(std::unique(rising.begin(), rising.end()), rising.end());
    return &rising;
  }

  std::vector<Comb> combs_;
  bool has_two_sides_;
  std::map<std::pair<const Positions*, bool>, std::vector<std::uint32_t>> lists_;
};

void add_combs(const Layout& layout, std::size_t side, std::vector<Comb>& combs) {
  for (std::size_t index = 0; index < layout.segments().size(); ++index) {
    combs.push_back(comb_of(layout, index, side));
  }
}

void add_ranges(const Comb& comb, std::uint64_t most, std::vector<Range>& ranges) {
  const std::size_t first = ranges.size();
  Folded inner{&comb, comb.low, comb.axes.size()};
  for (ranges.push_back({comb.low, 0}); inner.depth > 0; --inner.depth) {
    const RisingAxis& axis = comb.axes[inner.depth - 1];
    const std::size_t count = ranges.size() - first;
    if (axis.list != nullptr || axis.count > most / count) break;
    for (std::size_t at = 0; at < count * (axis.count - 1); ++at) {
      ranges.push_back({ranges[first + at].offset + axis.stride, 0});
    }
  }
  for (Range& range : std::span(ranges).subspan(first)) range.length = inner.end() - comb.low;
}

}  // namespace

std::vector<Range> covering_ranges(const Layout& layout) {
  const std::size_t segments = layout.segments().size();
  std::vector<Range> ranges;
  for (std::size_t index = 0; index < segments; ++index) {
    add_ranges(comb_of(layout, index, 0), std::max(kMostRanges / segments, kRangesOfAnySegment), ranges);
  }
  std::ranges::sort(ranges, {}, &Range::offset);
  std::vector<Range> joined;
  for (const Range range : ranges) {
    if (joined.empty() || range.offset > joined.back().end()) joined.push_back(range);
    joined.back().length = std::max(joined.back().end(), range.end()) - joined.back().offset;
  }
  return joined;
}

std::optional<Overlap> find_overlap(const Layout& layout) {
  std::vector<Comb> combs;
  add_combs(layout, 0, combs);
  return OverlapSearch(std::move(combs), false).run();
}

std::optional<Overlap> find_overlap(const Layout& first, const Layout& second) {
  std::vector<Comb> combs;
  add_combs(first, 0, combs);
  add_combs(second, 1, combs);
  return OverlapSearch(std::move(combs), true).run();
}

}  // namespace towline
