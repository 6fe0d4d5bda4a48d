#pragma once

#include "links.h"
#include "node/executor.h"

namespace towline::sim {

using protocol::OpId;

/// A node: the real executor and pool, with a clock of its own, and with simulated threads, streams and
/// connections. It checks the promises that concern it after each turn.
class Process final : public Executor {
 public:
  /// Work that is queued on a caller's stream.
  struct StreamWork {
    Duration takes;
    std::function<void()> at_its_end;
  };

  Process(Schedule& schedule, Network& network, Host& host, std::uint64_t incarnation);

  Schedule& schedule() const { return schedule_; }
  Network& network() const { return network_; }
  Host& host() const { return host_; }
  Links& links() { return links_; }
  std::uint64_t incarnation() const { return incarnation_; }
  Time clock() const;
  using Executor::engine;
  using Executor::withdraw;
  protocol::State& state() { return engine().state(); }

  /// Returns what `work` does, during which `Clock::now` is this process's.
  template <class Work>
  auto run(const Work& work) {
    const Running running(*this);
    return work();
  }
  template <class Work>
  auto turn(const Work& work) {
    const Running running(*this);
    const LockedScope scope(*this);
    return work();
  }
  /// Runs `event` unless the process has died. One that is frozen runs it when it thaws.
  void later(Duration delay, std::function<void()> event);
  void soon(std::function<void()> event) { later(schedule_.up_to(50us), std::move(event)); }
  /// How long a thread stays inside a gate.
  Duration dwell();

  /// The next call has to wait for it.
  std::optional<StreamWork> stream_work;
  /// What the threads of a slow reader's operations spend before each chunk, outside the gate.
  std::map<OpId, Duration> pauses;
  /// Called at the end of each turn, under the lock.
  std::vector<std::function<void()>> observers;
  /// Called once a cancel from a peer has taken effect.
  std::function<void(const protocol::Filter&)> on_cancel;

  void freeze(Duration span);
  void stall_a_thread(Duration span) { next_stall_ = span; }
  /// If it is `silent`, as when its host loses power, no peer is told.
  void kill(bool silent);
  /// Kills it once it has closed.
  void close(Duration patience);
  /// Ends all that it still had when it died. No thread of it may be left.
  void bury();

  bool is_alive() const { return is_alive_; }
  bool is_frozen() const { return schedule_.now() < thaws_at_; }
  bool is_at_rest();
  Time thaws_at() const { return thaws_at_; }
  /// Until then a stalled thread may keep a status waiting.
  Time stalled_until() const { return stalled_until_; }
  /// For a peer that has been dropped after that `silence`.
  void check_verdict(Duration silence) const;

  void attend(Duration /*patience*/, const std::atomic<bool>& /*one*/,
              const std::atomic<bool>& /*other*/) override {
    require(false, "no caller waits, as there is one thread");
  }

 private:
  class Running {
   public:
    explicit Running(const Process& process);
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running();

   private:
    Time outer_;
  };

  StreamWait stream_wait_of(const Call& call, bool is_limited) override;
  void on_removed(MemoryRegion /*region*/) override {}
  void on_settled() override;

  void arm_timer();
  void when_idle(Time deadline, const std::function<void()>& then);
  void check_pool();
  void check_lost_sessions();

  Schedule& schedule_;
  Network& network_;
  Host& host_;
  const std::uint64_t incarnation_;
  Duration clock_offset_;
  const double clock_drift_;
  Links links_;
  bool is_alive_ = true;
  bool is_closing_ = false;
  /// The latest freeze, and the end of the one before.
  Time froze_at_{};
  Time thaws_at_{};
  Time thawed_before_{};
  Duration next_stall_{};
  Time stalled_until_{};
  Time timer_ = kNever;
  /// A bit for each page of the pool that was held, and that was cached, after the last turn.
  std::array<std::uint64_t, 2> pages_{};
};

}  // namespace towline::sim
