// What copies on a GPU need: the kernel, private streams and pinned buffers. Making any of it may wait for
// all work on the GPU, so it is made once, before the first transfer, and lasts as long as the process.
#pragma once

#include <memory>

#include "base/text.h"
#include "memory/cuda/driver.h"

namespace towline::cuda {

constexpr std::uint64_t kBounceBytes = 4 * kMiB;

/// Throws kUnavailable, and may then be called again.
void prepare_device(int device);
/// The same on another thread. Null if the GPU is prepared.
std::shared_ptr<Event> start_preparing(int device);

/// These two wait until one is free. A holder of a buffer may ask for a stream, but not the other way round.
std::shared_ptr<CopyStream> borrow_stream(int device);
std::shared_ptr<char> borrow_bounce(int device);

}  // namespace towline::cuda
