#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "memory/layout.h"

namespace towline {

/// Memory that a caller has named by its address.
struct Region {
  Range range;
  bool writable = false;
  int device = kHost;
};

/// The readable host memory, if any, in a line of /proc/self/maps: "7f00-7f80 rw-p 00000000 00:00 0 path".
std::optional<Region> host_mapping(std::string_view line);

/// Asks the kernel and CUDA what lies at each range, without touching it. Throws kInvalidArgument unless each
/// is host memory that this process can read, or a GPU's: another accelerator's must never reach memcpy.
/// As that memory may go at any time, all copies are guarded from then on.
std::vector<Region> inspect(const std::vector<Range>& ranges);

/// Whether this thread's last `inspect` saw host memory at `range`. That asks no kernel, and may be out of
/// date.
bool was_host_memory(Range range, bool writing);

/// Whether the first and the last page of host memory can be read, or written, without a signal. It changes
/// nothing, and takes one system call for each.
bool is_accessible(Range range, bool writing);

}  // namespace towline
