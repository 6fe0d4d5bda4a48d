#include "base/signals.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "base/safeguard.h"

namespace towline {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

struct Displaced {
  std::atomic<Handler> handler = nullptr;
  std::atomic<int> flags = 0;
};

// Each displaced handler gets an entry point of its own; the first is for SIG_DFL. A later handler that calls
// or restores the one that it found thus continues down the chain, and not in a circle.
std::array<Displaced, 16> displaced;
std::atomic<Interceptor> the_interceptor = nullptr;

void dispatch_signal(const Displaced& next, int signal, siginfo_t* info, void* context) {
  if (the_interceptor.load()(signal, *info, *static_cast<ucontext_t*>(context))) return;
  struct sigaction action{};
  if (!TOWLINE_WITHOUT(signal_chain)) action.sa_sigaction = next.handler;
  if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) {
    if ((next.flags & SA_RESETHAND) != 0) ::signal(signal, SIG_DFL);
    return (next.flags & SA_SIGINFO) != 0 ? action.sa_sigaction(signal, info, context)
                                          : action.sa_handler(signal);
  }
  const bool was_sent = info->si_code <= 0;
  if (signal == SIGURG || (was_sent && action.sa_handler == SIG_IGN)) return;
  // A fault comes again by itself, so that the core dump shows its place and address.
  ::signal(signal, SIG_DFL);
  if (was_sent) ::raise(signal);
}

template <std::size_t... kSlots>
constexpr std::array<Handler, sizeof...(kSlots)> entry_points(std::index_sequence<kSlots...> /*slots*/) {
  return {[](int signal, siginfo_t* info, void* context) {
    dispatch_signal(displaced[kSlots], signal, info, context);
  }...};
}

constexpr auto kEntryPoints = entry_points(std::make_index_sequence<displaced.size()>());

bool claim_slot(Displaced& slot, Handler handler) {
  Handler found = nullptr;
  return slot.handler.compare_exchange_strong(found, handler) || found == handler;
}

}  // namespace

void intercept(std::initializer_list<int> signals, Interceptor interceptor) {
  the_interceptor = interceptor;
  for (const int signal : signals) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    if (std::ranges::find(kEntryPoints, action.sa_sigaction) != kEntryPoints.end()) continue;
    std::size_t slot = action.sa_handler == SIG_DFL ? 0 : 1;
    while (slot < displaced.size() && !claim_slot(displaced[slot], action.sa_sigaction)) ++slot;
    // Only a library that also insists on being first uses up the slots, and it passes signals on.
    if (slot == displaced.size()) continue;
    displaced[slot].flags = action.sa_flags;
    action.sa_sigaction = kEntryPoints[slot];
    action.sa_flags &= static_cast<int>(~SA_RESETHAND);
    action.sa_flags |= SA_SIGINFO | SA_ONSTACK | (slot == 0 ? SA_RESTART : 0);
    ::sigaction(signal, &action, nullptr);
  }
}

bool mask_signals(int how, std::initializer_list<int> signals) {
  sigset_t changed;
  sigset_t before;
  ::sigemptyset(&changed);
  for (const int signal : signals) ::sigaddset(&changed, signal);
  ::pthread_sigmask(how, &changed, &before);
  return ::sigismember(&before, *signals.begin()) == 1;
}

}  // namespace towline
