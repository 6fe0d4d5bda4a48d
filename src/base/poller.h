#pragma once

#include <cstdint>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"

namespace towline {

/// A flag that poll can wait for.
class Signal {
 public:
  Signal();
  void raise() const;
  void clear() const;
  int fd() const { return fd_.get(); }

 private:
  Fd fd_;
};

/// Level-triggered epoll. Several threads may wait at once, so readiness can be stale.
class Poller {
 public:
  static constexpr std::size_t kMostIds = 64;

  Poller();
  /// Starts or changes the watch on `fd`. `id` must not be zero.
  void watch(int fd, std::uint64_t id, bool for_writing = false) const;
  void forget(int fd) const;

  /// Readable while an id is ready or after `wake`, so another poller can watch it.
  int fd() const { return epoll_.get(); }

  /// The ids that are ready, which take turns if there are more than `most`. Returns early, perhaps with
  /// none, after `wake`.
  std::vector<std::uint64_t> wait(Time deadline, std::size_t most = kMostIds) const;
  /// The ids that are ready now. Leaves a `wake` to the thread in `wait`.
  std::vector<std::uint64_t> peek() const;
  /// Waits only for `wake`.
  void doze(Time deadline) const;
  void wake() const { waker_.raise(); }

 private:
  std::vector<std::uint64_t> collect(int timeout_ms, std::size_t most) const;

  Fd epoll_;
  Signal waker_;
};

/// Waits for one descriptor, and returns whether it is ready. May return early. Throws kCancelled on an
/// interrupt.
bool await_ready(int fd, bool for_writing, Time deadline, const Interrupt& interrupt);

}  // namespace towline
