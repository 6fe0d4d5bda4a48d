#include "base/threads.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/heap_reserve.h"

namespace towline {
namespace {

thread_local bool was_spawned = false;

// A new thread inherits the mask of the thread that starts it.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    ::sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS}) ::sigdelset(&blocked, fault);
    ::pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  ~BlockedSignals() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

Threads::~Threads() {
  const std::lock_guard lock(shared_->mutex);
  shared_->reap();
  for (std::thread& thread : shared_->running) thread.detach();
}

void Threads::spawn(const char* name, std::function<void()> work) {
  const std::lock_guard lock(shared_->mutex);
  const BlockedSignals blocked;
  std::list<std::thread> added(1);
  auto body = [name, shared = shared_, self = added.begin(), work = std::move(work)]() mutable {
    ::pthread_setname_np(::pthread_self(), name);
    const ReserveScope reserve;
    // A thread's own variables, and its record of exceptions, are allocated at their first use. That aborts
    // if it fails, and does not draw on the reserve. So room is made for them first.
    ::operator delete(::operator new(16 * kKiB, std::nothrow));
    was_spawned = true;
    std::ignore = std::current_exception();
    work();
    work = nullptr;
    std::unique_lock finishing(shared->mutex);
    std::thread earlier = std::exchange(shared->last_ended, std::move(*self));
    shared->running.erase(self);
    shared->changed.notify_all();
    finishing.unlock();
    if (earlier.joinable()) earlier.join();
  };
  try {
    added.front() = std::thread(std::move(body));
  } catch (const std::system_error& error) {
    fail(Code::kUnavailable, Reason::kOutOfResources, "cannot start a thread: ", error.what(),
         hint("raise the limit on threads (ulimit -u, or the cgroup's pids.max), or on memory (ulimit -v)"));
  }
  shared_->running.splice(shared_->running.end(), added);
}

void Threads::join(Time deadline) {
  std::unique_lock lock(shared_->mutex);
  shared_->changed.wait_until(lock, deadline, [this] {
    return std::ranges::all_of(shared_->running, [](const std::thread& thread) {
      return thread.get_id() == std::this_thread::get_id();
    });
  });
  shared_->reap();
}

void Threads::Shared::reap() {
  if (last_ended.joinable()) last_ended.join();
}

bool is_own_thread() { return was_spawned; }

}  // namespace towline
