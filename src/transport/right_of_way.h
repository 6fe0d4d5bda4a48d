#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

#include "base/safeguard.h"
#include "memory/gate.h"
#include "protocol/ids.h"
#include "transport/pace.h"

namespace towline {

/// Estimates of time are taken to be right within this factor.
constexpr double kPaceMargin = 1.25;

/// Which session goes first on a node's link, in one direction. TCP shares a link evenly, so under overload
/// all transfers would miss their deadlines together. Instead a transfer that is about to miss its own bids
/// with each chunk. The oldest that the whole link could still save wins, and the other sessions yield.
/// Thread-safe.
class RightOfWay {
 public:
  struct Bid {
    protocol::SessionId session = 0;
    /// The bytes a second at which it would make its deadline.
    double needed_pace = 0;
    Time began{};
    /// The bid ends when this closes.
    std::weak_ptr<const Gate> gate{};
  };

  /// For each chunk of any session that crosses the link.
  void count(std::uint64_t bytes, Time now) {
    const std::lock_guard lock(mutex_);
    now = std::max(now, link_.counted_at());
    now - link_.counted_at() > kIdle ? link_.resume(now) : void(link_.count(bytes, now));
  }

  /// Of all sessions together. Zero if it is not known.
  double pace(Time now) const {
    const std::lock_guard lock(mutex_);
    return now - link_.counted_at() > kIdle ? 0 : link_.pace();
  }

  void bid(Bid bid, Time now) {
    const std::lock_guard lock(mutex_);
    // To win, a transfer needs time to spare. Once it has won, it gets the benefit of the doubt.
    const bool is_better = rank(bid, 1 / kPaceMargin) < rank(best_, kPaceMargin);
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
  static constexpr Duration kIdle = std::chrono::milliseconds(250);

  // Of those that seem too late to save, the one that needs least goes first.
  std::pair<double, Time> rank(const Bid& bid, double margin) const {
    return {bid.needed_pace > margin * link_.pace() ? bid.needed_pace / margin : 0, bid.began};
  }

  bool holds(Time now) const {
    const auto gate = best_.gate.lock();
    return gate && !gate->is_closed() && now < until_.load();
  }

  mutable std::mutex mutex_;
  PaceMeter link_;
  Bid best_;
  std::atomic<Time> until_ = Time::min();
};

}  // namespace towline
