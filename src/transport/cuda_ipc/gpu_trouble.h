#pragma once

#include <array>
#include <functional>
#include <mutex>

#include "base/clock.h"
#include "memory/stretches.h"

namespace towline {

/// Why a neighbour's GPU memory has had to take a slower route. Thread-safe.
class GpuTrouble {
 public:
  using Warn = std::function<void(Reach closed, const std::string& cause)>;

  explicit GpuTrouble(Warn warn) : warn_(std::move(warn)) {}

  /// Leaves that way alone for a while, and longer each time. `way` is direct or staged. Each cause is logged
  /// once.
  void note(Reach way, const Error& why);
  bool is_closed(Reach way) const;
  /// For the statistics; empty if there was none.
  std::string findings() const;

 private:
  struct Way {
    std::string problem;
    Duration penalty{};
    Time retry_at{};
  };

  const Warn warn_;
  mutable std::mutex mutex_;
  std::array<Way, 2> ways_;
};

}  // namespace towline
