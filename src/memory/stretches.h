#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace towline {

/// How a device gets at a part of a payload. These numbers travel.
enum class Reach : std::uint8_t {
  kDirect,  ///< An export has it.
  kStaged,  ///< It must be copied into memory that has one.
  kOnHost,  ///< It is host memory, in an item that neighbours otherwise read from a GPU.
};

/// A payload, cut where the way to reach it changes.
struct Stretches {
  /// With more, the chunks would be too short to gain from it.
  static constexpr std::size_t kMost = 16384;

  struct Stretch {
    std::uint64_t end = 0;
    Reach reach = Reach::kDirect;
  };

  void add(std::uint64_t bytes, Reach reach, bool starts_anew = false) {
    if (list.empty() || starts_anew || list.back().reach != reach) list.push_back({size(), reach});
    list.back().end += bytes;
  }
  std::uint64_t size() const { return list.empty() ? 0 : list.back().end; }
  /// `offset` must be less than the size.
  Stretch at(std::uint64_t offset) const {
    return *std::ranges::upper_bound(list, offset, {}, &Stretch::end);
  }
  bool has(Reach reach) const { return std::ranges::count(list, reach, &Stretch::reach) > 0; }
  /// For those that a peer has sent.
  bool fit(std::uint64_t bytes) const {
    return size() == bytes && std::ranges::is_sorted(list, {}, &Stretch::end);
  }

  std::vector<Stretch> list{};
};

}  // namespace towline
