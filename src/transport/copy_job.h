#pragma once

#include <functional>
#include <memory>

#include "base/thread_pool.h"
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
  /// The session whose peer has the source.
  std::uint64_t owner = ThreadPool::kThisNode;
  /// That peer has yet to show that it can be read without a wait.
  bool may_stall = false;

  /// Copies one chunk. False if none was left.
  bool step() const;
  std::uint64_t chunk_bytes() const;
  /// A caller that waits may do the work itself, unless that could keep it past its deadline.
  bool suits_a_caller() const {
    return !may_stall && source_device == kHost && transfer->destination().device() == kHost;
  }
};

/// With `caller_helps`, one thread's share is left to a caller that runs `step` until it returns false, or
/// else submits the job again. That saves two wake-ups on a small job.
void submit(ThreadPool& pool, const std::shared_ptr<const CopyJob>& job, bool caller_helps);

}  // namespace towline
