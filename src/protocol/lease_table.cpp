#include "protocol/lease_table.h"

#include <algorithm>

namespace towline::protocol {

// A part grows tensor by tensor.
std::uint64_t Lease::unwritten() const {
  if (ends.empty()) return item->unwritten;
  const auto next = std::ranges::upper_bound(ends, item->ready(), {}, [](auto both) { return both.first; });
  return layout.size() - (next == ends.begin() ? 0 : next[-1].second);
}

}  // namespace towline::protocol
