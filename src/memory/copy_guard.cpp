#include "memory/copy_guard.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <memory>

#include "base/fd.h"
#include "base/safeguard.h"
#include "base/signals.h"
#include "base/threads.h"

namespace towline {
namespace {

// A stray one harms nobody: by default it is ignored, and debuggers pass it on in silence.
constexpr int kAlarmSignal = SIGURG;
// The host may install a handler at any time. To ask before each copy would cost more than a small call.
constexpr Duration kHandlerCheckPeriod = std::chrono::milliseconds(10);

struct ThreadGuard {
  sigjmp_buf exit{};
  std::atomic<bool> is_copying = false;
  std::atomic<bool> has_faulted = false;
  std::atomic<std::uint64_t> fault_address = 0;
  Time next_check{};
  /// When the timer fires. On a node's own threads it runs on between copies, as setting it is slow.
  Time alarm{};
  int timer = -1;
  /// A forked child has none of its parent's timers.
  unsigned timer_generation = 0;
  bool had_blocked_alarm = false;

  bool has_timer() const { return timer >= 0 && timer_generation == fork_generation(); }
};

std::atomic<bool> is_guarding = false;
// Handlers find the guard by this key, as the first use of a thread_local in a library may allocate.
pthread_key_t guard_key;

ThreadGuard* guard_of_thread() { return static_cast<ThreadGuard*>(::pthread_getspecific(guard_key)); }

[[noreturn]] void leave_copy() { ::siglongjmp(guard_of_thread()->exit, 1); }

// The jump follows the handler's return, at which the kernel restores the signal mask and the FPU's modes.
bool stop_copy(int signal, const siginfo_t& info, ucontext_t& context) {
  const bool is_alarm = info.si_code == SI_TIMER && info.si_value.sival_ptr == &guard_key;
  // A handler that came too lately to be noticed may pass a fault on with raise().
  const bool is_fault = signal != kAlarmSignal && (info.si_code > 0 || info.si_code == SI_TKILL);
  ThreadGuard* guard = guard_of_thread();
  if (!(is_alarm || is_fault) || guard == nullptr || !guard->is_copying.exchange(false)) return is_alarm;
  guard->has_faulted = is_fault;
  guard->fault_address = info.si_code > 0 ? reinterpret_cast<std::uint64_t>(info.si_addr) : 0;
#ifdef __x86_64__
  greg_t* registers = context.uc_mcontext.gregs;
  registers[REG_RSP] = (registers[REG_RSP] & -16) - 8;  // As after a call.
  registers[REG_RIP] = reinterpret_cast<greg_t>(&leave_copy);
#elif defined(__aarch64__)
  context.uc_mcontext.pc = reinterpret_cast<std::uint64_t>(&leave_copy);
#else
  ::pthread_sigmask(SIG_SETMASK, &context.uc_sigmask, nullptr);
  leave_copy();
#endif
  return true;
}

void delete_timer(void* of_thread) {
  auto& guard = *static_cast<ThreadGuard*>(of_thread);
  if (guard.has_timer()) ::syscall(SYS_timer_delete, std::exchange(guard.timer, -1));
  guard.next_check = guard.alarm = {};
}

// These are system calls, as glibc before 2.34 has its wrappers in another library. A zero stops the timer.
bool set_alarm(ThreadGuard& guard, Time when) {
  if (!guard.has_timer()) {
    sigevent event{};
    event.sigev_value.sival_ptr = &guard_key;
    event.sigev_signo = kAlarmSignal;
    event.sigev_notify = SIGEV_THREAD_ID;
    event._sigev_un._tid = static_cast<pid_t>(::syscall(SYS_gettid));
    guard.timer = -1;
    guard.timer_generation = fork_generation();
    if (::syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &guard.timer) != 0) return false;
  }
  const std::int64_t time = std::chrono::nanoseconds(when.time_since_epoch()).count();
  const itimerspec setting{{}, {time / std::nano::den, time % std::nano::den}};
  if (::syscall(SYS_timer_settime, guard.timer, TIMER_ABSTIME, &setting, nullptr) != 0) return false;
  guard.alarm = when;
  return true;
}

void prepare_guard(ThreadGuard& guard, Time deadline) {
  const Time now = Clock::now();
  if (now >= deadline) throw permit_lapsed();
  if (now >= guard.next_check) {
    if (!TOWLINE_WITHOUT(handlers_stay_first) || !is_guarding) guard_copies();
    if (::pthread_setspecific(guard_key, &guard) != 0) throw std::bad_alloc();
    mask_signals(SIG_UNBLOCK, {SIGSEGV, SIGBUS});
    guard.next_check = Clock::now() + kHandlerCheckPeriod;
  }
  if (deadline == kNever) return;
  if (!TOWLINE_WITHOUT(permit_alarm)) guard.had_blocked_alarm |= mask_signals(SIG_UNBLOCK, {kAlarmSignal});
  if (set_alarm(guard, deadline)) return;
  fail(Code::kUnavailable, Reason::kOutOfResources,
       "the target has no timer with which to stop a late write: ", errno_text(errno),
       hint("raise its ulimit -i, or allow timer_create in its sandbox"));
}

// A caller's thread gets its mask back, and no stray signal to cut a later wait short.
void release_guard(ThreadGuard* guard) {
  if (is_own_thread()) return;
  if (guard->alarm != Time{}) set_alarm(*guard, {});
  if (std::exchange(guard->had_blocked_alarm, false)) mask_signals(SIG_BLOCK, {kAlarmSignal});
}

// False if the guard was not ready, or the alarm has come.
bool try_copy(ThreadGuard& guard, Time deadline, void (*call)(const void*), const void* work) {
  if (sigsetjmp(guard.exit, 0) != 0) {
    if (!guard.has_faulted) return false;
    const std::string place = guard.fault_address != 0 ? cat(" at ", hex(guard.fault_address)) : "";
    throw memory_gone(cat("host memory", place, " in process ", ::getpid()));
  }
  guard.is_copying.store(true, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  // An alarm that lies after this reading finds the flag set.
  const Time now = Clock::now();
  const bool is_ready =
      now < guard.next_check && (deadline == kNever || (now < guard.alarm && guard.alarm <= deadline));
  if (is_ready) call(work);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  guard.is_copying.store(false, std::memory_order_relaxed);
  return is_ready;
}

}  // namespace

void guard_copies() {
  static const int problem = ::pthread_key_create(&guard_key, delete_timer);
  if (problem != 0) fail_errno(Code::kUnavailable, "cannot create a thread key", problem);
  if (!TOWLINE_WITHOUT(fault_handlers)) intercept({SIGSEGV, SIGBUS}, stop_copy);
  intercept({kAlarmSignal}, stop_copy);
  is_guarding = true;
}

bool copies_are_guarded() { return is_guarding; }

Error memory_gone(std::string_view which) {
  return make_error(Code::kInvalidArgument, Reason::kMemoryGone, which,
                    " is gone: it was unmapped, protected or truncated",
                    hint("unregister memory before you free it or put it to sleep"));
}

Error permit_lapsed() {
  return make_error(Code::kTimeout, Reason::kPermitLapsed, "the writer's permit has lapsed");
}

void run_guarded(Time deadline, void (*call)(const void*), const void* work) {
  thread_local ThreadGuard guard;
  if (try_copy(guard, deadline, call, work)) return;
  const std::unique_ptr<ThreadGuard, void (*)(ThreadGuard*)> releases(&guard, release_guard);
  do {
    prepare_guard(guard, deadline);
  } while (!try_copy(guard, deadline, call, work));
}

}  // namespace towline
