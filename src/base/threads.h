#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "base/clock.h"

namespace towline {

/// The threads of one node. They take no signals, which stay with the host program.
/// A thread that is stuck in the kernel is left behind, so each must own all that it uses.
class Threads {
 public:
  ~Threads();
  /// `name` shows in top and gdb, and has at most 15 characters. `work` must not throw.
  /// Throws kUnavailable if no thread can be had.
  void spawn(const char* name, std::function<void()> work);
  /// Waits for all threads but the caller's.
  void join(Time deadline);

 private:
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    std::list<std::thread> running;
    /// Each thread joins the one that ended before it, so only the last keeps its stack.
    std::thread last_ended;

    void reap();
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

/// True on a thread that `Threads` has started, and false on a caller's.
bool is_own_thread();

/// Lets go of `owner` on the process's `ThreadPool`, for what is slow to release. Without a thread, does it
/// here.
void release_in_background(std::shared_ptr<const void> owner);

/// The same for a container, or anything else that holds such owners. It is left empty.
template <class Holder>
void dispose(Holder& holder) {
  attempt([&] { release_in_background(std::make_shared<Holder>(std::move(holder))); });
  holder = Holder();
}

}  // namespace towline
