#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/fair_queue.h"
#include "base/threads.h"

namespace towline {

/// The threads for all that can block. Any thread may use it.
///
/// Up to `size` of them work at once. While some of those are stuck, a few spare ones serve the owners that
/// have no thread, so that a stuck peer or GPU holds up no other.
class ThreadPool : public std::enable_shared_from_this<ThreadPool> {
 public:
  static constexpr unsigned kSpareThreads = 8;
  /// For work that no peer has asked for. Other owners are sessions.
  static constexpr std::uint64_t kThisNode = 0;

  struct Task {
    std::uint64_t owner = kThisNode;
    /// Called until it returns false. Must not throw.
    std::function<bool()> step;
    /// The bytes that it copies, and how many threads may run its steps at once.
    std::uint64_t bytes = 0;
    std::uint64_t width = 1;
  };

  /// A thread starts when it is needed, and ends once it has had nothing to do for `linger`.
  ThreadPool(Threads& threads, const char* name, unsigned size, Duration linger);

  unsigned size() const { return size_; }
  /// These two throw kUnavailable if there is no thread at all, and kCancelled after `stop`.
  void submit(Task task);
  void run(std::uint64_t owner, std::function<void()> work);
  /// The threads end once the tasks that they have are done.
  void stop();

 private:
  struct Queued {
    Task task;
    std::uint64_t running = 0;
  };
  struct Step {
    std::uint64_t owner;
    Time began;
  };
  using Entry = FairQueue<std::shared_ptr<Queued>>::Entry;

  void recruit();
  Entry* next_task();
  void work();
  void run_step(Entry entry, std::unique_lock<std::mutex>& lock);

  Threads& threads_;
  const char* const name_;
  const unsigned size_;
  const Duration linger_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  FairQueue<std::shared_ptr<Queued>> tasks_;
  std::vector<Step> steps_;
  /// How many more threads the tasks could use.
  std::uint64_t vacancies_ = 0;
  std::uint64_t last_number_ = 0;
  std::uint64_t started_ = 0;
  bool is_stopped_ = false;
};

}  // namespace towline
