// The kernels behind copy.h, for ranges that lie in host memory. Each is fit for `run_guarded`.
#pragma once

#include "memory/layout.h"

namespace towline::host {

/// From this size of a destination the stores bypass the cache. A smaller payload is likely to be used while
/// it is still there.
constexpr std::uint64_t kStreamFrom = std::uint64_t{8} << 20U;

void gather(const Layout& source, Range range, char* buffer);
void scatter(const char* buffer, const Layout& destination, Range range);
/// A payload too large for the cache goes around it.
void copy(const Layout& source, const Layout& destination, Range range);

}  // namespace towline::host
