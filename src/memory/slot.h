#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "memory/range.h"

namespace towline {

/// Ranges of a pool that together hold one stretch of bytes, in this order.
class Extents {
 public:
  Extents() = default;
  explicit Extents(std::vector<Range> ranges) : ranges_(std::move(ranges)) {
    for (const Range range : ranges_) starts_.push_back(starts_.back() + range.length);
  }

  std::span<const Range> ranges() const { return ranges_; }
  std::uint64_t length() const { return starts_.back(); }

  /// The ranges of the pool that hold a part of the stretch. Nothing if they are more than `most`.
  std::vector<Range> under(Range part, std::size_t most = ~std::size_t{0}) const {
    std::vector<Range> found;
    std::size_t index = std::ranges::upper_bound(starts_, part.offset) - starts_.begin() - 1;
    if (most < ranges_.size() - index && starts_[index + most] < part.end()) return found;
    for (std::uint64_t at = part.offset; at < part.end(); at = starts_[++index]) {
      found.push_back(
          {ranges_[index].offset + (at - starts_[index]), std::min(part.end(), starts_[index + 1]) - at});
    }
    return found;
  }

 private:
  std::vector<Range> ranges_;
  std::vector<std::uint64_t> starts_{0};
};

/// The room of one item in a pool: one extent, or several if no gap was large enough.
struct Slot {
  struct Scattered {
    explicit Scattered(std::vector<Range> ranges) : extents(std::move(ranges)) {}

    const Extents extents;
    /// The extents side by side, once `Pool::address` has been asked for that.
    std::shared_ptr<char> mapping;
    std::mutex mutex;
  };

  /// That of its request.
  std::uint64_t id = 0;
  std::uint64_t length = 0;
  Range first{};
  std::shared_ptr<Scattered> scattered{};

  bool is_scattered() const { return scattered != nullptr; }
  std::span<const Range> extents() const {
    return scattered ? scattered->extents.ranges() : std::span(&first, length > 0 ? 1 : 0);
  }
};

}  // namespace towline
