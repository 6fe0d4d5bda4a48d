#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "towline/error.h"

namespace towline {

/// Where the time of one transfer went, from its call to its final status.
struct Span {
  using Time = std::chrono::system_clock::time_point;

  enum class Activity : std::uint8_t { kWaitForPeer, kWaitForRoom, kWaitForGpu, kCopy };
  struct Phase {
    Activity activity;
    Time began;
    Time ended;
  };

  /// Such as "get", "put", "push" or "take".
  std::string_view operation;
  std::string key{};
  std::string group{};
  /// The other ends, as far as they are known. At most 16.
  std::vector<std::string> peers{};
  /// The slowest route that the payload took, as in `Stats::bytes_by_route`. A sender names the route that it
  /// granted last. Empty if nothing moved.
  std::string_view route{};
  /// The size of the payload, or zero if the transfer ended before that was known.
  std::uint64_t bytes = 0;
  Time began{};
  Time ended{};
  /// In order, and without gaps. At most 64, of which the last takes all the rest.
  std::vector<Phase> phases{};
  std::optional<Error> error{};
};

/// Gets the span of one transfer. It runs on any thread, and must neither block nor throw.
using SpanSink = std::function<void(Span)>;

}  // namespace towline
