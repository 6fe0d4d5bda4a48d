#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "base/safeguard.h"
#include "memory/permit.h"

namespace towline {

/// The fence behind a final status. A thread touches an operation's memory only while it holds a pass, and
/// never waits for a peer while it does. So closing the gate empties it soon, whatever the peer does.
class Gate {
 public:
  class Pass {
   public:
    explicit Pass(Gate& gate) : gate_(gate.enter() ? &gate : nullptr) {}
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass() {
      if (gate_ != nullptr) gate_->leave();
    }
    /// False if the gate is closed.
    explicit operator bool() const { return gate_ != nullptr; }

   private:
    Gate* gate_;
  };

  /// `on_empty` runs on the last thread to leave, if the gate was closed while it was inside.
  /// With a `permit`, the first thread that comes too late for it closes the gate.
  explicit Gate(std::function<void()> on_empty, std::shared_ptr<const Permit> permit = nullptr)
      : on_empty_(std::move(on_empty)), permit_(std::move(permit)) {}

  /// True if nobody is inside. May be repeated. Later renewals of the permit are for other gates, and give a
  /// thread that is still inside this one no more time.
  bool close() {
    if (Time unset = kNever; permit_ && !TOWLINE_WITHOUT(no_renewal_after_revoke))
      last_deadline_.compare_exchange_strong(unset, permit_->deadline());
    if (TOWLINE_WITHOUT(closing_gate) && state_ == 0) return true;
    return (state_.fetch_or(kClosed) & ~kClosed) == 0;
  }
  bool is_closed() const { return (state_.load() & kClosed) != 0; }
  bool has_lapsed() const { return lapsed_; }
  /// False once the permit, if there is one, has run out. It reads the clock itself: a time that was read
  /// earlier may lie before a stall.
  bool is_in_time() const { return !permit_ || Clock::now() < deadline(); }
  /// For each copy that lands bytes, so that one that stalls with its pass stops too.
  Time deadline() const {
    const Time permitted = permit_ ? permit_->deadline() : kNever;  // First, as a renewal follows the close.
    return std::min(permitted, last_deadline_.load());
  }
  /// Whether a system call may write to the memory. No deadline stops the kernel in the middle of its copy.
  bool admits_the_kernel() const { return !permit_ || TOWLINE_WITHOUT(permit_keeps_kernel_out); }

 private:
  static constexpr std::uint32_t kClosed = 1U << 31U;

  bool enter() {
    std::uint32_t state = state_.load();
    while ((state & kClosed) == 0) {
      if (state_.compare_exchange_weak(state, state + 1)) return is_permitted();
    }
    return false;
  }

  bool is_permitted() {
    if (is_in_time()) return true;
    lapsed_ = true;
    close();
    leave();
    return false;
  }

  void leave() {
    if (state_.fetch_sub(1) == (kClosed | 1U)) on_empty_();
  }

  std::atomic<std::uint32_t> state_ = 0;
  std::function<void()> on_empty_;
  std::shared_ptr<const Permit> permit_;
  std::atomic<Time> last_deadline_ = kNever;
  std::atomic<bool> lapsed_ = false;
};

}  // namespace towline
