// Whether segments share a byte. They may interleave in any way without doing so.
//
// Segments whose extents lie apart cost a sort. So do those that keep to their own part of each row, as the
// layers, halves and heads of a cache do. The rest are compared run by run, in the memory of their lists.
#pragma once

#include <optional>
#include <vector>

#include "memory/layout.h"

namespace towline {

/// The indices of two segments.
struct Overlap {
  std::size_t first;
  std::size_t second;
};

/// Two segments of the layout that share a byte, in their order. A segment whose own axes cross each other
/// counts as filling its gaps.
std::optional<Overlap> find_overlap(const Layout& layout);
/// The same for a segment of each.
std::optional<Overlap> find_overlap(const Layout& first, const Layout& second);

/// A few sorted ranges that lie apart and hold all its bytes. A segment whose outer axes are short is cut
/// along them, so that views such as `cache[:, block]` of different blocks have no range in common.
std::vector<Range> covering_ranges(const Layout& layout);

}  // namespace towline
