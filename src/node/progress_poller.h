#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/poller.h"
#include "base/spin.h"
#include "net/shm_queue.h"

namespace towline {

/// Shares the watch over a node's sockets and queues between its control thread and the callers that wait.
/// Needs no lock.
///
/// A wake-up costs more than a small transfer. So while requests come in quick succession, the control thread
/// lingers awake between them; and while calls do, it dozes, and leaves the answers to their callers.
class ProgressPoller {
 public:
  using Ready = std::vector<std::uint64_t>;

  const Poller& poller() const { return poller_; }
  /// The queue of that id has had input, and is worth a look until the control thread next sleeps.
  void note(std::uint64_t id, const std::shared_ptr<net::ShmQueue>& queue);
  void forget(std::uint64_t id);

  /// For the control thread. Returns early, perhaps with nothing, after `poller().wake()`.
  Ready await(Time deadline);
  /// If so, the control thread returns from `await` within a millisecond.
  bool is_dozing() const { return is_dozing_; }

  /// For a caller: passes what is ready to `handle` until `is_done`, or for at most `patience`.
  template <class IsDone, class Handle>
  void attend(Duration patience, const IsDone& is_done, const Handle& handle) {
    begin_call(patience);
    end_call(spinner_.spin(patience, [&] {
      if (const Ready ready = is_done() ? Ready() : peek(); !ready.empty()) handle(ready);
      return is_done();
    }));
  }

 private:
  struct Lively {
    std::uint64_t id;
    std::shared_ptr<net::ShmQueue> queue;
    bool is_attended = false;
  };

  void begin_call(Duration patience);
  void end_call(bool is_done);
  Ready peek();
  bool doze(Time deadline);
  void attend_queues();
  Ready leave_queues();

  Poller poller_;
  Spinner spinner_;
  std::mutex mutex_;
  std::vector<Lively> lively_;
  Time peeked_at_{};

  /// Only the control thread's: whether its last input came soon after it began to wait.
  bool lingers_ = false;
  std::atomic<bool> is_dozing_ = false;
  /// The calls in a row that began soon after the one before, and did not have to sleep.
  std::atomic<unsigned> streak_ = 0;
  /// Until when a caller is waiting, or is expected back.
  std::atomic<Time> caller_until_ = Time::min();
};

}  // namespace towline
