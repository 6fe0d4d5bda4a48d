#pragma once

#include <cstdint>
#include <map>

#include "memory/range.h"

namespace towline {

/// A multiset of ranges, which may repeat and overlap. It counts the users of each byte.
class RangeSet {
 public:
  void add(Range region) { change(region, 1); }
  /// Undoes one `add` of the same region.
  void remove(Range region) { change(region, -1); }
  /// True if each of its bytes has a user.
  bool covers(Range range) const;
  /// The bytes that have a user.
  std::uint64_t bytes() const { return bytes_; }

 private:
  using Steps = std::map<std::uint64_t, std::int64_t>;
  void change(Range region, std::int64_t by);
  std::int64_t users_before(Steps::iterator step);

  Steps users_from_;  // The count from each address up to the next.
  std::uint64_t bytes_ = 0;
};

}  // namespace towline
