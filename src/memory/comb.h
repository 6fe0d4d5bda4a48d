// Strided memory as a set of bytes, and exact searches for the sets that share one.
#pragma once

#include <algorithm>
#include <bit>
#include <compare>
#include <cstdint>
#include <map>
#include <vector>

namespace towline {

/// `count` places, `stride` bytes apart.
struct Step {
  std::uint64_t stride = 0;
  std::uint64_t count = 1;

  std::uint64_t span() const { return stride * (count - 1); }
  auto operator<=>(const Step&) const = default;
};

/// Runs of contiguous bytes, repeated by each step. Each stride passes all that the steps before it reach.
struct Pattern {
  std::uint64_t run = 0;
  std::vector<Step> steps{};

  /// Takes steps in any order. Where they cross each other, the gaps count as filled.
  static Pattern of(std::uint64_t run, std::vector<Step> steps);
  /// From its first byte to its last.
  std::uint64_t extent() const;
  auto operator<=>(const Pattern&) const = default;
};

/// A pattern whose first byte is at `low`.
struct Comb {
  std::uint64_t low = 0;
  Pattern pattern{};
  auto operator<=>(const Comb&) const = default;
};

/// The addresses at which a pattern would have to start in order to share a byte with a comb. They form a
/// comb themselves, though its steps may cross.
class Collisions {
 public:
  /// They count from `origin`.
  Collisions(std::uint64_t low, const Pattern& placed, const Pattern& moving, std::uint64_t origin = 0);

  /// Calls `accept(value)` for the entries of an ordered map whose keys are such addresses, perhaps more than
  /// once, until it returns true. It jumps over all other entries, and over the addresses that have none.
  template <class Map, class Accept>
  bool any(Map& sorted, const Accept& accept) const {
    return any(sorted, accept, low_, levels_.size());
  }

 private:
  // These addresses may lie below zero.
  __extension__ using Wide = __int128;
  struct Level {
    Wide stride;
    Wide count;
    Wide inner_extent;
  };

  template <class Map, class Accept>
  bool any(Map& sorted, const Accept& accept, Wide low,
           std::size_t depth) const {  // NOLINT(misc-no-recursion)
    const auto first_from = [&sorted](Wide address) {
      return sorted.lower_bound(static_cast<std::uint64_t>(std::clamp<Wide>(address, 0, ~std::uint64_t{0})));
    };
    if (depth == 0) {
      for (auto next = first_from(low); next != sorted.end() && next->first < low + run_; ++next) {
        if (accept(next->second)) return true;
      }
      return false;
    }
    const Level& level = levels_[depth - 1];
    for (Wide place = 0; place < level.count; ++place) {
      const auto next = first_from(low + place * level.stride);
      if (next == sorted.end()) return false;
      const Wide beyond = next->first - (low + place * level.stride + level.inner_extent);
      if (beyond >= 0) place += beyond / level.stride + 1;
      if (place < level.count && any(sorted, accept, low + place * level.stride, depth - 1)) return true;
    }
    return false;
  }

  Wide low_;
  Wide run_;
  std::vector<Level> levels_;
};

/// Combs of one pattern that together have exactly the bytes of `comb`, and whose sizes are powers of two.
std::pair<Pattern, std::vector<std::uint64_t>> in_powers_of_two(const Comb& comb);

/// Finds the combs that share a byte with another, without visiting those that only interleave with it.
///
/// Combs of one pattern are sorted by their starts, so that one search of `Collisions` covers them all. Sizes
/// are reduced to powers of two, which leaves few patterns in each stretch of memory.
template <class Value>
class CombIndex {
  using Starts = std::multimap<std::uint64_t, Value>;
  using Patterns = std::map<Pattern, Starts>;
  /// Aligned stretches of memory, each at least as long as the patterns that start in it.
  using Cells = std::map<std::uint64_t, Patterns>;
  using Widths = std::map<int, Cells>;

 public:
  struct Place {
    // NOLINTBEGIN(readability-redundant-typename): Clang 14 needs it.
    typename Widths::iterator width;
    typename Cells::iterator cell;
    typename Patterns::iterator pattern;
    typename Starts::iterator start;
    // NOLINTEND(readability-redundant-typename)
  };

  bool empty() const { return widths_.empty(); }

  /// Appends to `places`, each of which must be given to `erase`.
  void insert(const Comb& comb, const Value& value, std::vector<Place>& places) {
    const auto [pattern, lows] = in_powers_of_two(comb);
    // Contiguous patterns are so few that they can share one cell.
    const int bits = pattern.steps.empty()
                         ? kWidest
                         : std::min(static_cast<int>(std::bit_width(pattern.extent())), kWidest);
    if (places.capacity() - places.size() < lows.size()) places.reserve(2 * places.size() + lows.size());
    const auto width = widths_.try_emplace(bits).first;
    for (const std::uint64_t low : lows) {
      const auto cell = width->second.try_emplace(low >> bits << bits).first;
      const auto alike = cell->second.try_emplace(pattern).first;
      places.push_back({width, cell, alike, alike->second.emplace(low, value)});
    }
  }

  void erase(const Place& place) {
    place.pattern->second.erase(place.start);
    if (place.pattern->second.empty()) place.cell->second.erase(place.pattern);
    if (place.cell->second.empty()) place.width->second.erase(place.cell);
    if (place.width->second.empty()) widths_.erase(place.width);
  }

  /// Calls `accept(value)` for those that share a byte with the comb, perhaps more than once, until it
  /// returns true.
  template <class Accept>
  bool any(std::uint64_t low, const Pattern& pattern, const Accept& accept) const {
    const auto in_cell = [&](const Patterns& cell) {
      return std::ranges::any_of(cell, [&](const auto& alike) {
        return Collisions(low, pattern, alike.first).any(alike.second, accept);
      });
    };
    return std::ranges::any_of(widths_, [&](const auto& width) {
      const std::uint64_t reach =
          width.first == kWidest ? ~std::uint64_t{0} : std::uint64_t{2} << width.first;
      return Collisions(low, pattern, {reach}).any(width.second, in_cell);
    });
  }

 private:
  static constexpr int kWidest = 62;

  Widths widths_;
};

}  // namespace towline
