#pragma once

#include <vector>

#include "memory/layout.h"

namespace towline {

/// Memory that a caller has named by its address.
struct Region {
  Range range;
  bool writable = false;
};

/// Asks the kernel what lies at each range, without touching it. Throws kInvalidArgument unless all are
/// host memory that this process can read: an accelerator's pointer must never reach memcpy.
std::vector<Region> inspect(const std::vector<Range>& ranges);

}  // namespace towline
