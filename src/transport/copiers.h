#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "base/threads.h"
#include "transport/transfer.h"

namespace towline {

/// A transfer whose source this process can read by itself.
struct CopyJob {
  std::shared_ptr<Transfer> transfer{};
  /// Writes one chunk to the destination. May throw.
  std::function<void(const Layout& destination, Range chunk)> copy;
  /// Runs after the last chunk, and throws if the source may have changed meanwhile. Optional.
  std::function<void()> confirm{};
  /// The GPU that has the source, if one does.
  int source_device = kHost;
  /// Runs before each chunk, outside the gate, for what may take too long for a permit. Optional; may throw.
  std::function<void()> prepare{};

  /// Copies one chunk. False if none was left.
  bool step() const;
  std::uint64_t chunk_bytes() const;
  /// A caller that waits may do the work itself, unless a GPU that hangs could keep it past its deadline.
  bool suits_a_caller() const { return source_device == kHost && transfer->destination().device() == kHost; }
};

/// The threads that run copy jobs. Jobs take turns by the chunk, so a large one does not hold up a small one.
class Copiers : public std::enable_shared_from_this<Copiers> {
 public:
  /// Threads start when they are first needed.
  Copiers(Threads& threads, unsigned limit) : threads_(threads), limit_(limit) {}

  /// With `caller_helps`, one thread's share is left to a caller that runs `step` until it returns false,
  /// or else submits the job again. That saves two wake-ups on a small job.
  void submit(const std::shared_ptr<const CopyJob>& job, bool caller_helps);
  /// The threads end once the jobs that they have are done or stopped.
  void stop();

 private:
  void work();

  Threads& threads_;
  const unsigned limit_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::list<std::shared_ptr<const CopyJob>> shares_;  // A job is here once for each thread that it can use.
  std::size_t started_ = 0;
  std::size_t busy_ = 0;
  bool stopped_ = false;
};

}  // namespace towline
