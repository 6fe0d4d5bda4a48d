#include "node/progress_poller.h"

#include <algorithm>
#include <utility>

namespace towline {
namespace {

// What counts as quick succession.
constexpr Duration kQuick = std::chrono::microseconds(60);
constexpr unsigned kLongStreak = 4;
// The longest that a peer's request waits once callers have stopped coming.
constexpr Duration kDoze = std::chrono::microseconds(500);
// While queues are lively, sockets get a system call this often.
constexpr Duration kPeekPeriod = std::chrono::microseconds(10);

}  // namespace

void ProgressPoller::note(std::uint64_t id, const std::shared_ptr<net::ShmQueue>& queue) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(lively_, id, &Lively::id) == lively_.end()) lively_.push_back({id, queue});
}

void ProgressPoller::forget(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  std::erase_if(lively_, [id](const Lively& one) { return one.id == id; });
}

ProgressPoller::Ready ProgressPoller::await(Time deadline) {
  if (doze(deadline)) return peek();
  const Time start = Clock::now();
  Ready ready;
  if (lingers_) {
    attend_queues();
    spinner_.spin(kQuick, [&] { return !(ready = peek()).empty(); });
  }
  if (ready.empty()) ready = leave_queues();
  if (ready.empty()) ready = poller_.wait(deadline);
  // The allowance is for the wake-up. A caller that waits looks for its own answers.
  const Time now = Clock::now();
  lingers_ = !ready.empty() && now - start < 2 * kQuick && now >= caller_until_.load();
  return ready;
}

bool ProgressPoller::doze(Time deadline) {
  if (streak_ < kLongStreak || Clock::now() >= caller_until_.load()) return false;
  // Set before the second look, so that a caller who leaves now is either seen there, or wakes this thread.
  is_dozing_ = true;
  if (const Time now = Clock::now(); now < caller_until_.load()) {
    attend_queues();
    poller_.doze(std::min(deadline, now + kDoze));
  }
  is_dozing_ = false;
  return true;
}

void ProgressPoller::begin_call(Duration patience) {
  const Time now = Clock::now();
  const unsigned streak = now < caller_until_.exchange(now + patience) ? streak_ + 1 : 0;
  streak_.store(std::min(streak, kLongStreak), std::memory_order_relaxed);
}

void ProgressPoller::end_call(bool is_done) {
  caller_until_ = is_done ? Clock::now() + kQuick : Time::min();
  if (!is_done && is_dozing_) poller_.wake();
}

ProgressPoller::Ready ProgressPoller::peek() {
  Ready ready;
  {
    const std::lock_guard lock(mutex_);
    bool is_attended = false;
    for (const Lively& one : lively_) {
      if (one.queue->has_input()) ready.push_back(one.id);
      is_attended = is_attended || one.is_attended;
    }
    if (is_attended) {
      const Time now = Clock::now();
      // Input that is there goes first, unless it never pauses.
      if (now - peeked_at_ < (ready.empty() ? kPeekPeriod : 10 * kPeekPeriod)) return ready;
      peeked_at_ = now;
    }
  }
  for (const std::uint64_t id : poller_.peek()) ready.push_back(id);
  return ready;
}

void ProgressPoller::attend_queues() {
  const std::lock_guard lock(mutex_);
  for (Lively& one : lively_) {
    if (!std::exchange(one.is_attended, true)) one.queue->set_attended(true);
  }
}

ProgressPoller::Ready ProgressPoller::leave_queues() {
  const std::lock_guard lock(mutex_);
  Ready ready;
  for (const Lively& one : std::exchange(lively_, {})) {
    if (!one.is_attended) continue;
    one.queue->set_attended(false);
    if (one.queue->has_input()) ready.push_back(one.id);
  }
  return ready;
}

}  // namespace towline
