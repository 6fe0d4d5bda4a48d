// Carries work that needs the GIL from a node's threads, which never take it, to a thread that has it.
#pragma once

#include <functional>

namespace towline::bindings::courier {

/// Queues `call` for the courier's own thread, from any thread. On a caller's thread it could swallow a
/// KeyboardInterrupt, or need a lock that the caller holds. It must not throw.
void defer(std::function<void()> call);

/// Lets go of a Python object: at once if this thread has the GIL, and else on the next that comes by.
void release(std::function<void()> deleter);
/// Runs the releases that are queued, so that a caller who sees a final status finds its buffers unpinned.
/// Needs the GIL.
void finish_releases();

/// The courier's thread, until `stop`. Needs the GIL.
void run();
void stop();
bool has_stopped();
bool is_this_thread();

}  // namespace towline::bindings::courier
