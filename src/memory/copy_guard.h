// Stops a copy of host memory in its tracks: when its memory is gone, or when its time is up.
//
// Both come as a signal to the copying thread, whose handler leaves the copy. For the deadline that is SIGURG
// from a timer. The kernel delivers it before a stalled thread runs another instruction, whatever the stall.
#pragma once

#include <string_view>

#include "base/clock.h"

namespace towline {

/// From here on, all copies of this process are guarded. It is for memory that is known only by its address,
/// and so may go at any time. Puts handlers in front of those for SIGSEGV, SIGBUS and SIGURG, which still get
/// all signals but those of a copy.
void guard_copies();
/// If so, only `run_guarded` and the kernel may touch a caller's memory.
bool copies_are_guarded();

Error memory_gone(std::string_view which);
Error permit_lapsed();

void run_guarded(Time deadline, void (*call)(const void*), const void* work);

/// Runs `work`, which stores nothing from `deadline` on. Throws `permit_lapsed` or `memory_gone`.
/// It may be left at any instruction, and may start again. So it must take no lock, own nothing, throw
/// nothing, and make no other guarded copy.
template <class Work>
void run_guarded(Time deadline, const Work& work) {
  if (deadline == kNever && !copies_are_guarded()) return work();
  const auto call = [](const void* erased) { (*static_cast<const Work*>(erased))(); };
  run_guarded(deadline, call, &work);
}

}  // namespace towline
