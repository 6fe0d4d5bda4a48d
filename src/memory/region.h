#pragma once

#include <vector>

#include "memory/layout.h"

namespace towline {

/// Memory that a caller has named by its address.
struct Region {
  Range range;
  bool writable = false;
  int device = kHost;
};

/// Asks the kernel and CUDA what lies at each range, without touching it. Throws kInvalidArgument unless each
/// is host memory that this process can read, or a GPU's: another accelerator's must never reach memcpy.
std::vector<Region> inspect(const std::vector<Range>& ranges);

}  // namespace towline
