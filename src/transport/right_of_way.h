#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <tuple>

#include "base/safeguard.h"
#include "protocol/ids.h"
#include "transport/gate.h"

namespace towline {

/// Which session goes first on a node's link, in one direction. TCP shares a link evenly, so under overload
/// all transfers would miss their deadlines together. Instead a transfer that is about to miss its own bids
/// with each chunk. The oldest wins, and the other sessions yield. Thread-safe.
class RightOfWay {
 public:
  struct Bid {
    protocol::SessionId session = 0;
    /// It seems too late to save, and so ranks behind all others.
    bool is_late = false;
    Time began{};
    /// The bid ends when this closes.
    std::weak_ptr<const Gate> gate{};
  };

  void bid(Bid bid, Time now) {
    const std::lock_guard lock(mutex_);
    const bool is_better = std::tie(bid.is_late, bid.began) < std::tie(best_.is_late, best_.began);
    if (holds(now) && !is_better && bid.session != best_.session) return;
    best_ = std::move(bid);
    until_ = now + kHold;
  }

  bool must_yield(protocol::SessionId session, Time now) const {
    if (now >= until_.load() || TOWLINE_WITHOUT(right_of_way)) return false;
    const std::lock_guard lock(mutex_);
    return session != best_.session && holds(now);
  }

 private:
  // So a peer that has stalled loses its place by itself.
  static constexpr Duration kHold = std::chrono::seconds(1);

  bool holds(Time now) const {
    const auto gate = best_.gate.lock();
    return gate && !gate->is_closed() && now < until_.load();
  }

  mutable std::mutex mutex_;
  Bid best_;
  std::atomic<Time> until_ = Time::min();
};

}  // namespace towline
