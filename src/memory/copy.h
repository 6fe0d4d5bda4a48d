// Copies between layouts in host or GPU memory. All bytes have landed once a call has returned.
// With a GPU a call waits for it, so its thread must hold no lock; and it may throw kUnavailable.
// Host memory that is gone throws too, as copy_guard.h describes. From a `deadline` on, a call stores no byte
// and starts no work on a GPU, and throws kTimeout.
#pragma once

#include "base/clock.h"
#include "memory/layout.h"

namespace towline {

/// Packs `range` of the payload into `buffer`, which is host memory.
void gather(const Layout& source, Range range, char* buffer);
/// The whole payload.
std::string packed(const Layout& source);

/// Unpacks `buffer` into `range` of the payload.
void scatter(const char* buffer, const Layout& destination, Range range, Time deadline = kNever);

/// Copies `range` between two layouts of one payload.
void copy(const Layout& source, const Layout& destination, Range range, Time deadline = kNever);

/// How much to copy at a time: about 100 microseconds' worth. That is as long as a wake-up takes, and the
/// longest that a cancel waits.
std::uint64_t chunk_for(int source_device, int destination_device);

}  // namespace towline
