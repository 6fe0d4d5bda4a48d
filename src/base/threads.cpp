#include "base/threads.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <system_error>

#include "base/error.h"

namespace towline {
namespace {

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
  reap();
  for (Worker& worker : shared_->workers) worker.thread.detach();
}

void Threads::spawn(const char* name, std::function<void()> work) {
  const std::lock_guard lock(shared_->mutex);
  reap();
  const BlockedSignals blocked;
  std::list<Worker> added(1);
  auto body = [name, shared = shared_, self = added.begin(), work = std::move(work)]() mutable {
    ::pthread_setname_np(::pthread_self(), name);
    work();
    work = nullptr;
    const std::lock_guard finishing(shared->mutex);
    self->finished = true;
    shared->changed.notify_all();
  };
  try {
    added.front().thread = std::thread(std::move(body));
  } catch (const std::system_error& error) {
    fail(Code::kUnavailable, "cannot start a thread: ", error.what(),
         "; raise the limit on threads (ulimit -u, or the cgroup's pids.max)");
  }
  shared_->workers.splice(shared_->workers.end(), added);
}

void Threads::join(Time deadline) {
  std::unique_lock lock(shared_->mutex);
  shared_->changed.wait_until(lock, deadline, [this] {
    return std::ranges::all_of(shared_->workers, [](const Worker& worker) {
      return worker.finished || worker.thread.get_id() == std::this_thread::get_id();
    });
  });
  reap();
}

void Threads::reap() {
  shared_->workers.remove_if([](Worker& worker) {
    if (worker.finished) worker.thread.join();
    return worker.finished;
  });
}

void release_in_background(std::shared_ptr<const void> owner) {
  attempt([&] { Threads().spawn("towline-release", [last = std::move(owner)] {}); });
}

}  // namespace towline
