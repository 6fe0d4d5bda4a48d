// Copies between layouts in host or GPU memory. All bytes have landed once a call has returned.
// With a GPU a call waits for it, so its thread must hold no lock; and it may throw kUnavailable.
// Memory that is gone throws too, as copy_guard.h and cuda/backing.h describe. From the deadline of `until`
// on, a call stores no byte in host memory. Work that a GPU has yet to start is recalled then, and also when
// the gate of `until` closes.
#pragma once

#include "memory/layout.h"
#include "memory/until.h"

namespace towline {

/// Packs `range` of the payload into `buffer`, which lies on `device`.
void gather(const Layout& source, Range range, char* buffer, const Until& until = {}, int device = kHost);
/// The whole payload.
std::string packed(const Layout& source);

/// Unpacks `buffer`, which lies on `device`, into `range` of the payload.
void scatter(const char* buffer, const Layout& destination, Range range, const Until& until = {},
             int device = kHost);

/// Copies `range` between two layouts of one payload.
void copy(const Layout& source, const Layout& destination, Range range, const Until& until = {});

/// How much to copy at a time, and so the most that a cancel waits for. That is about as long as a wake-up
/// takes. On one GPU it is more, as each chunk waits for its turn among the model's kernels.
std::uint64_t chunk_for(int source_device, int destination_device);

}  // namespace towline
