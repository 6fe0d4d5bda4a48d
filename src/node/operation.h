#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "protocol/returns.h"
#include "towline/op.h"
#include "transport/copiers.h"

namespace towline {

class Runtime;

constexpr Duration kInterruptPeriod = std::chrono::milliseconds(50);

/// All that an operation can yield.
struct Result {
  Item item{};
  std::vector<RankResult> ranks{};
  /// As in `protocol::Results`.
  std::uint64_t number = 0;
  /// For a get or a take, and whether its tensors are the caller's `out`.
  std::shared_ptr<protocol::Receipt> receipt{};
  bool is_in_out = false;
};

/// Where the runtime leaves an operation's final status for those who wait.
class Operation {
 public:
  Operation(std::weak_ptr<Runtime> runtime, protocol::OpId id) : runtime_(std::move(runtime)), id_(id) {}

  /// The caller's handle. The result goes with its last copy, even if the runtime still holds the operation.
  static Op handle(const std::shared_ptr<Operation>& operation);
  static Operation& of(const Op& op) { return *op.operation_; }

  /// Hands `job` to a thread that waits for this operation. False if there is none.
  bool lend_waiter(std::shared_ptr<const CopyJob> job);
  void finish(Outcome outcome, Result result);
  /// For a caller that needs no tensors in the result, as they are its own. They then go when the operation
  /// ends, unless a thread waits that will take the result at once.
  void disown_tensors();

  bool done() const { return done_; }
  /// False if `deadline` or `interrupt` came first.
  bool wait(Time deadline, const Interrupt& interrupt);
  /// Needs `done`.
  Item result();
  /// All but the item, whether or not the operation succeeded. Throws kPending before its end.
  Result details();
  void start_cancel();
  bool cancel();
  /// For a caller that can no longer pass on the result. If a get or a take has succeeded, its item stays for
  /// the next one, and its status becomes kCancelled. `out` stands in for tensors that were disowned.
  void give_back(const std::optional<std::vector<Tensor>>& out = std::nullopt);
  void on_done(std::function<void()> callback);
  /// Throws kUnavailable in a forked child, where no thread would ever end the operation.
  void check_process() const;

 private:
  void wait_slice(Time deadline, bool spin);
  void spin_until(Time deadline);
  void help(const std::shared_ptr<const CopyJob>& job, Time deadline);

  const std::weak_ptr<Runtime> runtime_;
  const protocol::OpId id_;
  const unsigned generation_ = fork_generation();
  std::atomic<bool> done_ = false;
  std::atomic<bool> has_job_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  unsigned waiters_ = 0;
  bool abandoned_ = false;
  bool keeps_tensors_ = true;
  std::shared_ptr<const CopyJob> job_;
  Outcome outcome_;
  Result result_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace towline
