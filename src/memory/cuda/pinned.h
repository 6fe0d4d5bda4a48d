// Host memory that GPUs reach by themselves. It is kept track of for the whole process, as CUDA does.
#pragma once

#include <memory>

#include "memory/layout.h"

namespace towline::cuda {

/// Pins `range` until the result is gone. Throws kUnavailable.
std::shared_ptr<void> pin(int device, Range range);
/// A page-aligned buffer that goes to the next borrower of that size. Throws kUnavailable.
std::shared_ptr<char> borrow_pinned(int device, std::uint64_t bytes);
/// True if `range` comes from one of those two.
bool is_pinned(Range range);

}  // namespace towline::cuda
