#pragma once

#include <pthread.h>

namespace towline {

/// The one `State` of this process. It is never destroyed, as threads may outlive statics. A forked child
/// starts afresh, as a lock in it may be held.
template <class State>
State& per_process() {
  static State* current = [] {
    ::pthread_atfork(nullptr, nullptr, [] { current = new State; });
    return new State;
  }();
  return *current;
}

}  // namespace towline
