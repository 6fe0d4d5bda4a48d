// What copies on a GPU need: the kernel, private streams and pinned buffers. Making any of it may wait for
// all work on the GPU, so it is made once, before the first transfer, and lasts as long as the process.
#pragma once

#include <functional>
#include <memory>

#include "base/text.h"
#include "memory/cuda/driver.h"
#include "memory/until.h"

namespace towline::cuda {

constexpr std::uint64_t kBounceBytes = 4 * kMiB;

/// Returns why the GPU has to do without the kernel, if it does. Throws kUnavailable, and may then be called
/// again.
Outcome prepare_device(int device);
/// The same on another thread. Null if the GPU is prepared.
std::shared_ptr<Event> start_preparing(int device);

/// Has another thread do `work`, which may wait for the whole GPU, so that the caller can give up on it.
void run_aside(std::function<void()> work, const Until& until);

/// These three wait for the GPU's preparation, and throw what `until` does.
bool has_kernel(int device, const Until& until);
/// These two also wait until one is free. A holder of a buffer may ask for a stream, but not the other way
/// round.
std::shared_ptr<CopyStream> borrow_stream(int device, const Until& until);
std::shared_ptr<char> borrow_bounce(int device, const Until& until);
/// For a holder of another. Null if none is free.
std::shared_ptr<CopyStream> try_borrow_stream(int device);

}  // namespace towline::cuda
