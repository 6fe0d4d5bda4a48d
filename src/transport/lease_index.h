#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>

#include "base/safeguard.h"
#include "memory/copy.h"
#include "transport/backend.h"

namespace towline {

/// The memory that endpoints may serve, by the session and the request that it is leased to. Thread-safe.
class LeaseIndex {
 public:
  struct Found {
    std::shared_ptr<LeasedMemory> memory{};
    Time began{};
    /// Without memory: the lease has ended because a read failed.
    bool was_unreadable = false;

    /// Runs `work`, which reads the memory, if the lease holds. If it throws, the lease ends, and no other.
    template <class Work>
    wire::Answer read(const Work& work) const {
      Outcome problem;
      if (!memory) return ended();
      if (const Gate::Pass pass{memory->gate}) {
        problem = attempt(work);
        if (!problem) return wire::Answer::kHeld;
        if (memory->gate.is_closed()) return ended();
        memory->is_unreadable = true;
      }
      if (problem) memory->on_failure(*problem);
      return ended();
    }
    wire::Answer gather(Range range, char* buffer, int device = kHost) const {
      return read([&] { towline::gather(memory->layout, range, buffer, memory->gate, device); });
    }
    wire::Answer ended() const {
      const bool is_unreadable = memory ? memory->is_unreadable.load() : was_unreadable;
      return is_unreadable ? wire::Answer::kUnreadable : wire::Answer::kLeaseEnded;
    }
  };

  void add(protocol::RemoteRequestId lease, std::shared_ptr<LeasedMemory> memory) {
    const std::lock_guard lock(mutex_);
    leases_[lease] = {std::move(memory), Clock::now()};
  }

  void remove(protocol::RemoteRequestId lease) {
    const std::lock_guard lock(mutex_);
    const auto gone = leases_.extract(lease);
    if (gone && gone.mapped().memory->is_unreadable) unreadable_[failures_++ % unreadable_.size()] = lease;
  }

  /// Without memory, unless that range of the payload is leased and ready.
  Found find(protocol::RemoteRequestId lease, Range range) const {
    const std::lock_guard lock(mutex_);
    const auto found = leases_.find(lease);
    if (found == leases_.end())
      return {.was_unreadable = std::ranges::count(unreadable_, std::optional(lease)) > 0};
    const bool is_ready = Range{0, found->second.memory->ready}.contains(range);
    return is_ready || TOWLINE_WITHOUT(fetch_bounds_check) ? found->second : Found{};
  }

 private:
  mutable std::mutex mutex_;
  std::map<protocol::RemoteRequestId, Found> leases_;
  /// The last few, for the fetches that are still on their way.
  std::array<std::optional<protocol::RemoteRequestId>, 64> unreadable_{};
  std::size_t failures_ = 0;
};

}  // namespace towline
