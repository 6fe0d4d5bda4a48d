#pragma once

#include <algorithm>
#include <thread>

#include "base/clock.h"

namespace towline {

/// Paces a thread that polls a device. It spins for as long as a wake-up would take. Then it sleeps for a
/// small share of the time that it has waited, so a long wait costs little CPU and a short one little delay.
class Backoff {
 public:
  /// Zero means "look again at once".
  Duration next() {
    const Time now = Clock::now();
    since_ = std::min(since_, now);
    return now - since_ < kSpin ? Duration::zero() : std::min((now - since_) / 8, kLongest);
  }
  void pause() {
    const Duration span = next();
    span == Duration::zero() ? std::this_thread::yield() : std::this_thread::sleep_for(span);
  }
  void reset() { since_ = kNever; }

 private:
  static constexpr Duration kSpin = std::chrono::microseconds(100);
  static constexpr Duration kLongest = std::chrono::microseconds(500);

  Time since_ = kNever;
};

}  // namespace towline
