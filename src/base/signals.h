// Signals in a process whose handlers belong to the host program.
#pragma once

#include <ucontext.h>

#include <csignal>
#include <initializer_list>

namespace towline {

/// Runs in a signal handler. False passes the signal on.
using Interceptor = bool (*)(int signal, const siginfo_t& info, ucontext_t& context);

/// Puts `interceptor` in front of the present handlers of `signals`, unless it is there. Repeat it to get in
/// front of later ones too. A process has one interceptor.
void intercept(std::initializer_list<int> signals, Interceptor interceptor);

/// SIG_BLOCK or SIG_UNBLOCK, for this thread. True if the first of `signals` was blocked.
bool mask_signals(int how, std::initializer_list<int> signals);

}  // namespace towline
