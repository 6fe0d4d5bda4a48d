#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"
#include "base/safeguard.h"

namespace towline::protocol {

/// A time as it travels: nanoseconds on the sender's own clock.
inline std::uint64_t to_wire(Time time) {
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(time.time_since_epoch()).count());
}

inline Time from_wire(std::uint64_t reading) {
  return Time(std::chrono::nanoseconds(std::min(reading, to_wire(kNever))));
}

/// A time that a peer's clock has certainly reached, from readings that were each delayed by an unknown span.
class PeerClock {
 public:
  /// Two clocks differ in speed by at most one part in this many. NTP slews each by at most half as much.
  static constexpr int kDrift = 1000;

  PeerClock(std::uint64_t reading, Time now) : reading_(reading), read_at_(now) {}

  /// Keeps whichever reading was delayed least. `now` must not lie before the reading arrived.
  void learn(std::uint64_t reading, Time now) {
    if (reading > at_least(now)) *this = {reading, now};
  }

  std::uint64_t at_least(Time when) const {
    const Duration passed = when - read_at_;
    return reading_ + to_wire(Time(TOWLINE_WITHOUT(drift_allowance) ? passed : passed - passed / kDrift));
  }

 private:
  std::uint64_t reading_;
  Time read_at_;
};

}  // namespace towline::protocol
