#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace towline {

/// A stretch of a payload or of an address space.
struct Range {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;

  std::uint64_t end() const { return offset + length; }
  bool contains(Range inner) const {
    return inner.offset >= offset && inner.length <= length && inner.offset - offset <= length - inner.length;
  }
};

/// It is empty if they have nothing in common.
inline Range overlap_of(Range one, Range other) {
  const std::uint64_t start = std::max(one.offset, other.offset);
  return {start, std::max(start, std::min(one.end(), other.end())) - start};
}

/// The whole pages of the host that have a part of the addresses.
Range pages_around(Range addresses);

/// Caps the pieces of one read or write by address, so that its request and its grant fit in frames.
constexpr std::size_t kMaxPieces = std::size_t{1} << 21U;

/// Such as "the 4096 bytes at 0x7f10".
std::string describe(Range addresses);

/// Drops the empty pieces, and joins those that continue each other.
/// Throws kInvalidArgument if one wraps around the address space, or there are too many.
std::vector<Range> merged(std::vector<Range> pieces);

}  // namespace towline
