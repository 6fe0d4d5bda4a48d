#pragma once

#include <algorithm>
#include <atomic>

#include "base/clock.h"
#include "base/error.h"
#include "base/safeguard.h"
#include "memory/copy_guard.h"

namespace towline {

/// Until when a peer's writes may land. The peer waits for that time to pass before it reports a failure that
/// this node has not confirmed. One thread at a time extends it, and any may check it.
class Permit {
 public:
  void extend(Time until) { until_ = std::max(until_.load(), until); }
  Time deadline() const { return TOWLINE_WITHOUT(permit_check) ? kNever : until_.load(); }

 private:
  std::atomic<Time> until_ = Time::min();
};

}  // namespace towline
