#pragma once

#include <cstdint>

#include "base/clock.h"

namespace towline::protocol {

/// Judges a rank's read from another rank: whether that is alive, and whether the sender would be faster.
///
/// Only a sample read from the sender can tell the latter. It costs the sender's link, so it is taken seldom,
/// and only by a rank that falls behind its upstream, or whose upstream may itself be the slow one.
class HopWatch {
 public:
  enum class Verdict : std::uint8_t { kGoOn, kSample, kSilent, kSlow };
  /// How often to `review`, as a share of the patience.
  static constexpr int kReviews = 5;

  HopWatch() = default;
  /// A neighbour's memory is never slower than the sender's link.
  HopWatch(Time now, Duration patience, std::uint64_t size, std::uint64_t flow, bool is_neighbour)
      : patience_(patience),
        size_(size),
        began_(now),
        heard_(now),
        reviewed_(now),
        next_sample_(is_neighbour ? kNever : now + patience / 2),
        flow_(flow) {}

  void on_word(Time now, bool may_be_slow) {
    heard_ = now;
    doubts_upstream_ = may_be_slow;
  }
  void on_landed(Time now, std::uint64_t bytes) {
    heard_ = now;
    landed_ = bytes;
  }
  void on_sampled(std::uint64_t bytes) { sampled_ = bytes; }

  /// `ready` is what the upstream has. `flow` counts the bytes of all hops from it, as this one may only be
  /// waiting its turn. A sample lasts until the next review.
  Verdict review(Time now, std::uint64_t ready, std::uint64_t flow, bool may_sample);
  std::uint64_t landed() const { return landed_; }
  bool lags() const { return lags_; }

 private:
  Duration patience_{};
  std::uint64_t size_ = 0;
  Time began_{};
  Time heard_{};
  Time reviewed_{};
  Time next_sample_{};
  std::uint64_t landed_ = 0;
  std::uint64_t flow_ = 0;
  /// That of the flow, of late, in bytes a second.
  double pace_ = 0;
  bool doubts_upstream_ = false;
  bool lags_ = false;
  bool is_sampling_ = false;
  std::uint64_t sampled_ = 0;
};

}  // namespace towline::protocol
