// What this process may use of its machine.
#pragma once

#include <cstdint>

namespace towline {

/// The cores in the affinity mask, capped by the cgroup's quota. At least one.
unsigned usable_cores();

/// The memory that is available, capped by the cgroup's limit.
std::uint64_t usable_memory();

}  // namespace towline
