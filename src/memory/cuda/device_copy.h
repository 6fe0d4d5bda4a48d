#pragma once

#include "memory/cuda/mirror.h"
#include "memory/layout.h"
#include "memory/until.h"

namespace towline::cuda {

/// A payload from `offset` on.
struct CopyEnd {
  const Layout& layout;
  std::uint64_t offset;
  /// For a peer's memory: where this process has mapped it.
  const Shifts* mapped = nullptr;
};

/// Copies with one launch, unless the plan is too large for one, and returns once all has landed. Each end
/// lies on `device` or in pinned memory. Whether it returns or throws, the GPU touches neither end
/// afterwards. Throws kUnavailable, what `until` does, kInvalidArgument if memory is gone, and kRefused if a
/// peer's is not mapped.
void copy(int device, const CopyEnd& from, const CopyEnd& to, std::uint64_t bytes, const Until& until);

}  // namespace towline::cuda
