#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/fd.h"
#include "protocol/operation.h"
#include "towline/op.h"
#include "transport/copy_job.h"

namespace towline {

class Executor;

constexpr Duration kInterruptPeriod = std::chrono::milliseconds(50);

/// Where the executor leaves an operation's final status for those who wait.
class Completion {
 public:
  /// With `has_waiter`, a thread is about to call `await_staging`, and may be given the copy to help with.
  Completion(std::weak_ptr<Executor> executor, bool has_waiter)
      : executor_(std::move(executor)), waiters_(has_waiter ? 1 : 0) {}

  /// The caller's handle. The result goes with its last copy, even if the executor still holds the operation.
  static Op handle(const std::shared_ptr<Completion>& completion);
  static Completion& of(const Op& op) { return *op.completion_; }

  // For the executor.
  protocol::OpId id() const { return id_; }
  void set_id(protocol::OpId id) { id_ = id; }
  /// Hands `job` to a thread that waits for this operation. False if there is none.
  bool lend_waiter(std::shared_ptr<const CopyJob> job);
  /// Its call may return. If it `is_copied`, its source may also change.
  void set_staged(bool is_copied);
  /// Keeps back the status of `parent` until this one has been given, which may be on another thread.
  void precede(std::shared_ptr<Completion> parent);
  /// `record` has the results. It is null if the operation goes on.
  void finish(Outcome outcome, std::unique_ptr<protocol::Operation> record);

  bool done() const { return done_; }
  /// False if `deadline` or `interrupt` came first.
  bool wait(Time deadline, const Interrupt& interrupt) { return wait_for(done_, deadline, interrupt, false); }
  /// Waits for the end. An interrupt cancels the operation, though it may yet turn out to have succeeded.
  Item await(const Interrupt& interrupt);
  /// The same until its source is in the pool, or it has ended. Throws its error if that came first.
  void await_staging(const Interrupt& interrupt);
  /// Needs `done`.
  Item result(bool with_tensors = true);
  /// These two throw kPending before the end.
  std::vector<RankResult> ranks();
  std::uint64_t number();
  std::vector<std::string> readers();
  /// The status of `Op::copied`.
  std::shared_ptr<Completion> copied();

  void start_cancel();
  bool cancel();
  void grow(std::uint64_t bytes);
  /// For a caller that needs no tensors in the result, as they are its own. They then go when the operation
  /// ends, unless a thread waits that will take the result at once.
  void disown_tensors();
  /// For a caller that can no longer pass on the result. If a get or a take has succeeded, its item stays for
  /// the next one, and its status becomes kCancelled. `out` stands in for tensors that were disowned.
  void give_back(const std::optional<std::vector<Tensor>>& out = std::nullopt);
  void on_done(std::function<void()> callback);
  /// Throws kUnavailable in a forked child, where no thread would ever end the operation.
  void check_process() const;

 private:
  bool wait_for(const std::atomic<bool>& flag, Time deadline, const Interrupt& interrupt, bool is_counted);
  void wait_or_cancel(const std::atomic<bool>& flag, const Interrupt& interrupt, bool is_counted);
  /// Copies, spins or sleeps, until `until` at the latest. Returns the job that it has not finished.
  std::shared_ptr<const CopyJob> pass_time(const std::atomic<bool>& flag, Time until, bool may_spin);
  void stop_waiting(std::shared_ptr<const CopyJob> job);
  void on_child_finished();
  std::unique_lock<std::mutex> lock_ended();
  /// Needs an outcome, and gives up the lock.
  [[noreturn]] void raise(std::unique_lock<std::mutex>& lock);

  const std::weak_ptr<Executor> executor_;
  const unsigned generation_ = fork_generation();
  protocol::OpId id_ = 0;
  std::atomic<bool> done_ = false;
  /// Its source is in the pool, or it has ended.
  std::atomic<bool> is_past_staging_ = false;
  std::atomic<bool> has_job_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  unsigned waiters_;
  unsigned sleepers_ = 0;
  bool is_abandoned_ = false;
  bool keeps_tensors_ = true;
  bool is_copied_ = false;
  std::shared_ptr<Completion> copied_;
  std::shared_ptr<Completion> parent_;
  /// The children that have ended and have no status yet, and the status that waits for theirs.
  unsigned ending_children_ = 0;
  std::optional<std::pair<Outcome, std::unique_ptr<protocol::Operation>>> kept_back_;
  std::shared_ptr<const CopyJob> job_;
  Outcome outcome_;
  std::unique_ptr<protocol::Operation> record_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace towline
