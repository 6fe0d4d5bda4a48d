#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/heap_reserve.h"
#include "node/calls.h"
#include "node/completion.h"
#include "node/metrics.h"
#include "protocol/engine.h"
#include "transport/backend.h"

namespace towline {

/// Runs the protocol's engine in turns, and carries out its actions on a `Backend`. A node and the simulator
/// each derive from it.
///
/// One lock guards it all, and any thread may take a turn: report an event, and carry out the actions that
/// follow. So a caller's request leaves on the caller's thread. No turn copies bulk data, waits for a peer or
/// runs a caller's code.
class Executor : public std::enable_shared_from_this<Executor> {
 public:
  /// One turn. It holds the lock while an event is reported, and then carries out all that follows from it.
  class LockedScope {
   public:
    explicit LockedScope(Executor& executor) : executor_(executor), lock_(executor.mutex_) {
      executor.engine_->begin_turn(executor.now());
    }
    LockedScope(const LockedScope&) = delete;
    LockedScope& operator=(const LockedScope&) = delete;
    ~LockedScope() { executor_.end_turn(lock_); }

   private:
    const ReserveScope reserve_;
    Executor& executor_;
    std::unique_lock<std::mutex> lock_;
  };

  Executor(const Options& options, const std::shared_ptr<Pool>& pool);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor();

  /// Runs `event` in a turn, if the executor still exists. It throws nothing.
  template <class Event>
  static void enter(const std::weak_ptr<Executor>& weak, const Event& event) {
    const auto alive = weak.lock();
    if (!alive || alive->is_inherited()) return;
    const LockedScope turn(*alive);
    attempt([&] { event(*alive); });
  }

  bool is_inherited() const { return generation_ != fork_generation(); }

  /// Throws kUnavailable once the node closes or has too many operations, and kInvalidArgument for memory
  /// that is not exposed. With `has_waiter`, the caller goes on to `Completion::await_staging`.
  Op start(Call call, bool has_waiter = false);
  void cancel(protocol::OpId op, const Error& why = protocol::by_the_caller());
  /// Nothing once the operation has ended.
  std::optional<std::vector<std::string>> readers(protocol::OpId op);
  /// The caller knows that this write has failed.
  void acknowledge(protocol::OpId stream, protocol::OpId write);
  void grow(protocol::OpId op, std::uint64_t bytes);
  /// Keeps the result of a get, a take or a read for the next one that asks for it.
  void give_back(protocol::Operation& received);
  /// For a caller that stops helping with a copy.
  void hand_on(const std::shared_ptr<const CopyJob>& job);
  /// For a caller that would otherwise sleep: handles what arrives until either flag is set, or for at most
  /// `patience`.
  virtual void attend(Duration patience, const std::atomic<bool>& one, const std::atomic<bool>& other) = 0;

 protected:
  /// Has another thread call its argument once some work on GPUs has ended, unless the result is gone by
  /// then.
  using StreamWait = std::function<std::shared_ptr<void>(std::function<void(const Outcome&)>)>;

  // These need a turn.
  protocol::Engine& engine() { return *engine_; }
  /// Null once the node is closed, when no session and no copy is left.
  void set_backend(Backend* backend);
  /// Ends one exposure of memory, once it has no user. Throws kNotFound.
  Op withdraw(std::uint64_t address, std::uint64_t length = 0);
  /// Carries out the actions so far, before the turn ends.
  void settle();
  /// These two happen once the lock is free.
  void release_later(std::shared_ptr<const void> owner) { deferred_.released.push_back(std::move(owner)); }
  void log_later(LogLevel level, const std::string& line);
  Metrics& metrics() { return metrics_; }

  /// The time of a turn.
  virtual Time now() const { return Clock::now(); }
  /// The wait for the work that must end before the call's memory is touched, or null. If it `is_limited`, it
  /// fails at the call's timeout. This runs without the lock.
  virtual StreamWait stream_wait_of(const Call& call, bool is_limited) = 0;
  virtual void on_removed(MemoryRegion region) = 0;
  /// False unless neighbours may still have those addresses mapped. `then` then follows in a later turn.
  virtual bool await_unmapping(Range /*addresses*/, const std::function<void()>& /*then*/) { return false; }
  /// The last step of each turn.
  virtual void on_settled() = 0;

  const Options options_;
  std::mutex mutex_;

 private:
  friend class Copies;

  /// What a turn leaves to do once the lock is free, as it may run a caller's code or take a turn of its own.
  struct DeferredWork {
    std::vector<std::shared_ptr<const void>> released;
    std::vector<std::pair<LogLevel, std::string>> logs;
    std::vector<std::pair<SpanSink, Span>> spans;
    /// With whether the source is in the pool.
    std::vector<std::pair<std::shared_ptr<Completion>, bool>> staged;
    /// The status of operations that go on, and the operations that have ended.
    std::vector<std::pair<std::shared_ptr<Completion>, Outcome>> reports;
    OwningQueue<protocol::Operation> ended;
  };

  void end_turn(std::unique_lock<std::mutex>& lock) noexcept;
  void wait_for_streams(protocol::Operation& op, const StreamWait& wait);
  void perform(protocol::Action action);
  void report(protocol::Operation& op);
  void finish(protocol::Operation& op);
  void trace(const protocol::Operation& op);
  void complete(std::unique_ptr<protocol::Operation> op);
  void place_result(protocol::Operation& op, const std::shared_ptr<Pool>& pool);

  const unsigned generation_ = fork_generation();
  const std::weak_ptr<Pool> pool_;
  std::unique_ptr<protocol::Engine> engine_;
  Backend* backend_ = nullptr;
  Metrics metrics_;
  DeferredWork deferred_;
};

}  // namespace towline
