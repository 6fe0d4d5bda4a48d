// The kernels behind copy.h, for ranges that lie in host memory. Each is fit for `run_guarded`.
#pragma once

#include "memory/layout.h"

namespace towline::host {

void gather(const Layout& source, Range range, char* buffer);
void scatter(const char* buffer, const Layout& destination, Range range);
/// A payload too large for the cache goes around it.
void copy(const Layout& source, const Layout& destination, Range range);

}  // namespace towline::host
