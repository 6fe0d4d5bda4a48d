#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "base/safeguard.h"
#include "memory/gate.h"
#include "memory/layout.h"
#include "transport/route.h"

namespace towline {

struct CopyJob;

/// One payload on its way into a destination, shared out in chunks among any number of threads.
class Transfer {
 public:
  /// Called with no lock held, once no thread writes to the destination or ever will. It is called once at
  /// most, and perhaps not at all after a `stop` that returned true.
  using OnEnd = std::function<void(const Outcome&)>;

  /// Hands a job to a caller that waits for this transfer. False if there is none.
  using Waiter = std::function<bool(const std::shared_ptr<const CopyJob>&)>;

  /// The destination must not be empty.
  Transfer(Layout destination, OnEnd on_end, std::shared_ptr<const Permit> permit = nullptr,
           Time deadline = kNever, Waiter waiter = nullptr);

  const Layout& destination() const { return destination_; }
  Gate& gate() { return gate_; }

  /// Both rise with each new transfer of the process.
  std::uint64_t number() const { return number_; }
  Time began() const { return began_; }
  /// When the protocol will stop it.
  Time deadline() const { return deadline_; }
  bool give_to_waiter(const std::shared_ptr<const CopyJob>& job) const { return waiter_ && waiter_(job); }

  /// The bytes that the source has written, from the first. Less than all only while an item grows.
  std::uint64_t ready() const { return ready_; }
  void set_ready(std::uint64_t bytes) { ready_ = std::min(bytes, destination_.size()); }

  /// The next chunk that is ready and that no thread has taken, while the transfer goes on.
  std::optional<Range> claim(std::uint64_t most);
  std::uint64_t unclaimed() const;
  std::uint64_t claimed() const { return claimed_; }
  bool has_started() const { return claimed_ > 0; }
  /// Counts a chunk as written. True for the last one, after which the caller calls `end`.
  bool landed(Range chunk) { return landed_.fetch_add(chunk.length) + chunk.length == destination_.size(); }

  /// Has `on_progress` told how many bytes have landed without a gap. It is set before the first chunk.
  void observe(std::function<void(std::uint64_t)> on_progress) { on_progress_ = std::move(on_progress); }
  bool is_observed() const { return on_progress_ != nullptr; }
  /// Follows `landed`, once the caller holds no pass and no lock.
  void tell_progress(Range chunk);

  /// A chunk that is about to be counted came from pages that the source may have changed before they landed.
  void note_lent_pages() { has_lent_pages_ = true; }
  bool has_lent_pages() const { return has_lent_pages_ && !TOWLINE_WITHOUT(lent_pages_confirmation); }
  /// A chunk takes this route. Of several, the slowest counts.
  void note_route(Route route) {
    for (Route known = route_; known < route && !route_.compare_exchange_weak(known, route);) {
    }
  }
  Route route() const { return route_; }
  /// For the statistics of a transfer whose stretches take different routes. Bytes that nobody has counted go
  /// to `route`.
  void count(Route route, std::uint64_t bytes) { counted_.at(static_cast<std::size_t>(route)) += bytes; }
  using BytesByRoute = std::array<std::uint64_t, kRouteNames.size()>;
  BytesByRoute bytes_by_route() const;
  /// The bytes that NICs have moved from or to a staging buffer.
  void count_staged_for_nics(std::uint64_t bytes) { staged_for_nics_ += bytes; }
  std::uint64_t staged_for_nics() const { return staged_for_nics_; }
  /// As in a grant. It is set before the first chunk.
  void note_fault() { has_faulted_ = true; }
  bool has_faulted() const { return has_faulted_; }

  /// The first outcome counts. The caller must hold no pass and no lock.
  void end(Outcome outcome);
  /// True if no thread is writing. Otherwise `OnEnd` follows.
  bool stop() { return gate_.close() || TOWLINE_WITHOUT(waiting_for_writers); }

 private:
  void report();

  static inline std::atomic<std::uint64_t> last_number = 0;

  const std::uint64_t number_ = ++last_number;
  const Time began_ = Clock::now();
  Layout destination_;
  OnEnd on_end_;
  Gate gate_;
  const Time deadline_;
  const Waiter waiter_;
  std::atomic<std::uint64_t> ready_ = destination_.size();
  std::atomic<std::uint64_t> claimed_ = 0;
  std::atomic<std::uint64_t> landed_ = 0;
  std::atomic<bool> has_lent_pages_ = false;
  std::atomic<Route> route_ = Route::kInline;
  std::array<std::atomic<std::uint64_t>, kRouteNames.size()> counted_{};
  std::atomic<std::uint64_t> staged_for_nics_ = 0;
  bool has_faulted_ = false;
  std::mutex mutex_;
  std::function<void(std::uint64_t)> on_progress_;
  /// The bytes before the first gap, and the ends of the chunks behind it by their offsets.
  std::uint64_t gapless_ = 0;
  std::map<std::uint64_t, std::uint64_t> ahead_;
  bool ended_ = false;
  bool reported_ = false;
  Outcome outcome_;
};

}  // namespace towline
