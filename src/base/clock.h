#pragma once

#include <algorithm>
#include <chrono>
#include <string_view>

#include "base/error.h"
#include "towline/options.h"

namespace towline {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

constexpr Time kNever = Time::max();

/// Checks a caller's span of time. Longer ones, infinity too, become ten years, so that sums cannot overflow.
inline Duration to_duration(Seconds seconds, std::string_view what) {
  if (!(seconds.count() >= 0)) {
    fail(Code::kInvalidArgument, what, " must be zero or more seconds, not ", seconds.count());
  }
  return std::chrono::ceil<Duration>(std::min<Seconds>(seconds, std::chrono::years(10)));
}

inline std::string format_duration(Duration duration) { return cat(Seconds(duration).count(), " s"); }

/// The timeout to give poll or epoll so that it returns no earlier than `deadline`.
inline int milliseconds_until(Time deadline) {
  if (deadline == kNever) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  return static_cast<int>(std::clamp<decltype(left)>(left, 0, 3'600'000));
}

}  // namespace towline
