#include "node/event_queue.h"

#include <array>

#include "node/completion.h"

namespace towline {
namespace {

constexpr std::size_t kMaxEvents = std::size_t{1} << 18U;

}  // namespace

Watch EventQueue::handle(const std::shared_ptr<EventQueue>& queue, std::function<void()> stop) {
  queue->stop_ = std::move(stop);
  return Watch({queue.get(), [queue](EventQueue* /*same*/) { queue->stop(); }});
}

void EventQueue::add(Event event) {
  const std::lock_guard lock(mutex_);
  if (events_.size() > kMaxEvents) return;
  if (events_.empty()) readable_.raise();
  events_.push_back(events_.size() < kMaxEvents ? std::move(event) : Event{Event::Kind::kOverflow});
  changed_.notify_all();
}

void EventQueue::end() {
  const std::lock_guard lock(mutex_);
  ended_ = true;
  readable_.raise();
  changed_.notify_all();
}

std::vector<Event> EventQueue::poll(Time deadline, const Interrupt& interrupt) {
  check_process();
  std::unique_lock lock(mutex_);
  while (events_.empty() && !ended_ && Clock::now() < deadline) {
    const Time until = interrupt ? std::min(deadline, Clock::now() + kInterruptPeriod) : deadline;
    if (changed_.wait_until(lock, until) == std::cv_status::no_timeout) continue;
    lock.unlock();
    if (interrupt && interrupt()) return {};
    lock.lock();
  }
  if (events_.empty() && ended_) fail(Code::kUnavailable, "the watch or its node is closed");
  if (!ended_) readable_.clear();
  return std::exchange(events_, {});
}

int EventQueue::fileno() const {
  check_process();
  return readable_.fd();
}

void EventQueue::stop() const { stop_(); }

void EventQueue::check_process() const {
  if (generation_ != fork_generation()) {
    fail(Code::kUnavailable, "the watch belongs to the parent of this forked process");
  }
}

std::string_view name(Event::Kind kind) {
  static constexpr std::array<std::string_view, 5> kNames = {"ready", "failed", "evicted", "peer-lost",
                                                             "overflow"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::vector<Event> Watch::poll(Seconds timeout, const Interrupt& interrupt) const {
  return queue_->poll(Clock::now() + to_duration(timeout, "timeout"), interrupt);
}

int Watch::fileno() const { return queue_->fileno(); }
void Watch::close() const { queue_->stop(); }

}  // namespace towline
