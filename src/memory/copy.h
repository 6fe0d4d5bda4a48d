// Copy kernels. All stores are visible to other threads once a call has returned.
#pragma once

#include "memory/layout.h"

namespace towline {

/// Packs `range` of the payload into `buffer`.
void gather(const Layout& source, Range range, char* buffer);
/// The whole payload.
std::string packed(const Layout& source);

/// Unpacks `buffer` into `range` of the payload.
void scatter(const char* buffer, const Layout& destination, Range range);

/// Copies `range` between two layouts of one payload. A payload too large for the cache goes around it.
void copy(const Layout& source, const Layout& destination, Range range);

}  // namespace towline
