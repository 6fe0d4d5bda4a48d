#pragma once

#include <vector>

#include "base/clock.h"
#include "towline/trace.h"

namespace towline::protocol {

/// What a traced operation records while it runs.
struct Trace {
  static constexpr std::size_t kMostPhases = 64;

  explicit Trace(SpanSink its_sink) : sink(std::move(its_sink)) {}

  /// What took no time is left out.
  void enter(Span::Activity activity, Time now) {
    if (!starts.empty() && starts.back().second >= now) starts.pop_back();
    if (starts.size() < kMostPhases && (starts.empty() || starts.back().first != activity))
      starts.emplace_back(activity, now);
  }

  /// Room is given out at the end of a turn, so a request that gets it there has not waited.
  void on_room(Time turn_began) {
    if (starts.size() > 1 && starts.back().first == Span::Activity::kWaitForRoom &&
        starts.back().second >= turn_began)
      starts.pop_back();
  }

  const SpanSink sink;
  std::vector<std::pair<Span::Activity, Time>> starts;
  /// Of a sender: the one that it granted last.
  std::string_view route;
};

}  // namespace towline::protocol
