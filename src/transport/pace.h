// How fast bytes move, and how many should be in flight. Neither class is thread-safe, or reads a clock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/clock.h"
#include "base/text.h"

namespace towline {

class PaceMeter {
 public:
  /// The time since the last count was idle.
  void resume(Time now) { counted_at_ = now; }
  Time counted_at() const { return counted_at_; }

  /// True if that has completed a sample.
  bool count(std::uint64_t bytes, Time now) {
    bytes_ += bytes;
    time_ += now - std::exchange(counted_at_, now);
    if (time_ < kSampleTime) return false;
    const double sample =
        static_cast<double>(std::exchange(bytes_, 0)) / Seconds(std::exchange(time_, {})).count();
    pace_ = pace_ == 0 ? sample : (pace_ + sample) / 2;
    return true;
  }

  /// In bytes a second. Zero until the first sample.
  double pace() const { return pace_; }

 private:
  static constexpr Duration kSampleTime = std::chrono::milliseconds(100);

  double pace_ = 0;
  Time counted_at_{};
  Duration time_{};
  std::uint64_t bytes_ = 0;
};

/// A chunk that has been asked for cannot be overtaken or taken back. So a session keeps only so many bytes
/// in flight that each is answered soon: on a slow link a small transfer then passes, and the pace shows
/// early.
class Window {
 public:
  std::uint64_t bytes() const { return bytes_; }

  /// A chunk has been answered after `delay`, in which up to `in_flight` bytes were under way.
  void note(std::uint64_t chunk, std::uint64_t in_flight, Duration delay) {
    delay = std::max(delay, Duration(1));
    least_delay_ = std::min(least_delay_, delay);
    const Duration target = kQueueTime + 2 * least_delay_;
    if (delay <= target && 2 * in_flight < bytes_) return;  // It has not been put to the test.
    const double fitting = static_cast<double>(in_flight) * (Seconds(target) / Seconds(delay));
    bytes_ =
        std::max(static_cast<std::uint64_t>(std::min(fitting, static_cast<double>(bytes_ + chunk))), kLeast);
  }

 private:
  // Well above the time for which a busy host keeps a thread waiting.
  static constexpr Duration kQueueTime = std::chrono::milliseconds(50);
  static constexpr std::uint64_t kLeast = 256 * kKiB;

  std::uint64_t bytes_ = 2 * kLeast;
  Duration least_delay_ = std::chrono::seconds(1);
};

}  // namespace towline
