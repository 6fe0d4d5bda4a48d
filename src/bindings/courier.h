// Carries work that needs the GIL from a node's threads, which never take it, to a thread that has it.
#pragma once

#include <functional>

namespace towline::bindings::courier {

/// Queues `task`, from any thread. It must not throw.
void defer(std::function<void()> task);

/// Runs `task` at once if this thread has the GIL, and defers it otherwise.
void run_with_gil(std::function<void()> task);

/// Runs what is queued. Needs the GIL.
void drain();

/// Sleeps until there is something to drain. False once `stop` has been called. Needs no GIL.
bool wait();
void stop();

}  // namespace towline::bindings::courier
