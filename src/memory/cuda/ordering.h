// Keeps Towline's work in order with the work on its callers' streams, without holding up those streams.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "memory/cuda/driver.h"

namespace towline::cuda {

/// A timeout of zero means not to wait for a peer or for room. It cannot mean not to wait for the GPU.
inline Time deadline_after(Duration timeout) {
  return Clock::now() + (timeout == Duration::zero() ? std::chrono::seconds(30) : timeout);
}

/// The work that was queued on some streams at one moment.
class StreamDependency {
 public:
  StreamDependency() = default;
  /// Throws kInvalidArgument if a stream is capturing a graph, or kUnavailable.
  explicit StreamDependency(const std::vector<Stream>& streams);
  /// That of the tensors' own streams, and of those that were recorded on them. It includes preparing their
  /// GPUs.
  static StreamDependency of(const std::vector<Tensor>& tensors);

  bool empty() const { return events_.empty(); }
  /// Asks the driver. Throws kUnavailable if the work has failed.
  bool has_finished();
  /// Makes that throw kTimeout once a call's `timeout` has passed.
  void limit(Duration timeout) { deadline_ = deadline_after(timeout); }

  /// Has another thread call `then` once the work has ended, unless the result is gone by then.
  [[nodiscard]] std::shared_ptr<void> when_finished(std::function<void(const Outcome&)> then) &&;

 private:
  std::vector<std::shared_ptr<Event>> events_;
  Time deadline_ = kNever;
};

/// An owner of `data` on which streams can be recorded. `give_back` runs once its last copy is gone and the
/// work on those streams has ended: on another thread, if there were any.
std::shared_ptr<void> stream_aware_owner(void* data, std::function<void()> give_back);

}  // namespace towline::cuda
