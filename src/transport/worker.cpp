#include "transport/worker.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>

#include "base/safeguard.h"

namespace towline {
namespace {

constexpr Duration kFencePeriod = std::chrono::milliseconds(1);

void control_epoll(const Fd& epoll, int operation, int fd, std::uint32_t events, Endpoint* endpoint) {
  epoll_event event{.events = events, .data = {.ptr = endpoint}};
  if (::epoll_ctl(epoll.get(), operation, fd, &event) != 0 && operation != EPOLL_CTL_DEL)
    fail_errno(Code::kUnavailable, "cannot watch a socket");
}

}  // namespace

Worker::Worker() : epoll_(::epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) fail_errno(Code::kUnavailable, "cannot create an epoll instance");
  control_epoll(epoll_, EPOLL_CTL_ADD, waker_.fd(), EPOLLIN, nullptr);
}

void Worker::add(const std::shared_ptr<Endpoint>& endpoint, OnBroken on_broken, Threads& threads) {
  Endpoints added{endpoint};
  const std::lock_guard lock(mutex_);
  if (!has_thread_) {
    if (!scratch_) scratch_ = std::make_unique<Scratch>();
    threads.spawn("towline-worker", [self = shared_from_this()] { self->run(); });
    has_thread_ = true;
  }
  endpoint->worker_ = shared_from_this();
  endpoint->on_broken_ = std::move(on_broken);
  endpoint->place_ = added.begin();
  ready_.splice(ready_.end(), added);
  if (std::exchange(is_asleep_, false)) waker_.raise();
}

void Worker::wake(Endpoint& endpoint) {
  std::unique_lock lock(mutex_);
  make_ready(endpoint);
  const bool was_asleep = std::exchange(is_asleep_, false);
  lock.unlock();
  if (was_asleep) waker_.raise();
}

std::size_t Worker::load() const {
  const std::lock_guard lock(mutex_);
  return ready_.size() + waiting_.size();
}

void Worker::make_ready(Endpoint& endpoint) {
  if (std::exchange(endpoint.is_waiting_, false)) ready_.splice(ready_.end(), waiting_, endpoint.place_);
}

void Worker::run() {
  while (const auto ready = await()) {
    for (std::size_t turn = 0; turn < *ready; ++turn) take_turn();
  }
}

std::optional<std::size_t> Worker::await() {
  std::unique_lock lock(mutex_);
  has_thread_ = !ready_.empty() || !waiting_.empty();
  if (!has_thread_) return std::nullopt;
  is_asleep_ = ready_.empty();
  const int timeout = is_asleep_ ? milliseconds_until(alarms_.empty() ? kNever : alarms_.begin()->first) : 0;
  lock.unlock();
  std::array<epoll_event, 64> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), timeout);
  lock.lock();
  is_asleep_ = false;
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(std::max(count, 0)))) {
    event.data.ptr == nullptr ? waker_.clear() : make_ready(*static_cast<Endpoint*>(event.data.ptr));
  }
  while (!alarms_.empty() && alarms_.begin()->first <= Clock::now()) {
    Endpoint& endpoint = *alarms_.extract(alarms_.begin()).value().second;
    endpoint.alarm_ = kNever;
    make_ready(endpoint);
  }
  return ready_.size();
}

// The endpoint counts as waiting from the start of its turn, so that no wake-up during the turn is lost.
void Worker::take_turn() {
  std::unique_lock lock(mutex_);
  std::shared_ptr<Endpoint> endpoint = ready_.front();
  waiting_.splice(waiting_.end(), ready_, ready_.begin());
  endpoint->is_waiting_ = true;
  lock.unlock();
  if (endpoint->is_on_pool_) return;
  if (!endpoint->problem_ && !endpoint->is_closed()) {
    const Outcome problem = attempt([&] { advance(*endpoint); });
    if (!problem) return;
    endpoint->problem_ = problem;
  }
  if (endpoint->fence()) return remove(std::move(endpoint));
  if (attempt([&] { watch(*endpoint, {false, false, Clock::now() + kFencePeriod}); })) wake(*endpoint);
}

void Worker::advance(Endpoint& endpoint) {
  if (endpoint.queue_) endpoint.queue_->feed(endpoint);
  const Endpoint::Wait wait = endpoint.poll(Clock::now());
  if (!endpoint.offloaded_) return watch(endpoint, wait);
  watch(endpoint, {false, false});
  endpoint.is_on_pool_ = true;
  const Outcome problem = attempt([&] {
    endpoint.node_->pool->run(endpoint.session_, [self = endpoint.shared_from_this()] {
      self->problem_ = attempt(std::exchange(self->offloaded_, nullptr));
      self->is_on_pool_ = false;
      self->wake();
    });
  });
  if (!problem) return;
  endpoint.is_on_pool_ = false;
  throw Error(*problem);
}

// An alarm is never put off. One that comes too early costs only a poll, and most turns are spared the work.
void Worker::watch(Endpoint& endpoint, Endpoint::Wait wait) {
  if (wait.until == Time::min()) return wake(endpoint);
  const std::uint32_t events = (wait.for_input ? EPOLLIN : 0U) | (wait.for_room ? EPOLLOUT : 0U);
  if (events != endpoint.events_) {
    const int operation = events == 0 ? EPOLL_CTL_DEL : endpoint.events_ == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
    control_epoll(epoll_, operation, endpoint.fd(), events, &endpoint);
    endpoint.events_ = events;
  }
  if (wait.until >= endpoint.alarm_) return;
  alarms_.emplace(wait.until, &endpoint);
  alarms_.erase({std::exchange(endpoint.alarm_, wait.until), &endpoint});
}

void Worker::remove(std::shared_ptr<Endpoint> endpoint) {
  watch(*endpoint, {false, false});
  alarms_.erase({endpoint->alarm_, endpoint.get()});
  {
    const std::lock_guard lock(mutex_);
    (std::exchange(endpoint->is_waiting_, false) ? waiting_ : ready_).erase(endpoint->place_);
  }
  const Outcome problem = endpoint->is_closed_.exchange(true) ? std::nullopt : endpoint->problem_;
  const OnBroken on_broken = std::move(endpoint->on_broken_);
  // Its last chunk may have left work that it would have come back for.
  if (endpoint->queue_ && !TOWLINE_WITHOUT(handing_on_work)) endpoint->queue_->wake_one();
  endpoint.reset();
  if (problem && on_broken) attempt([&] { on_broken(*problem); });
}

void Workers::add(const std::shared_ptr<Endpoint>& endpoint, const Worker::OnBroken& on_broken,
                  std::span<const std::weak_ptr<Endpoint>> siblings) {
  const auto cost = [&](const std::weak_ptr<Worker>& place) {
    const auto worker = place.lock();
    const auto is_there = [&](const std::weak_ptr<Endpoint>& sibling) {
      const auto alive = sibling.lock();
      return alive && alive->worker() == worker;
    };
    return std::pair(std::ranges::count_if(siblings, is_there), worker ? worker->load() : 0);
  };
  const auto add_at = [&](std::weak_ptr<Worker>& place) {
    auto worker = place.lock();
    if (!worker) place = worker = std::make_shared<Worker>();
    worker->add(endpoint, on_broken, threads_);
  };
  if (!attempt([&] { add_at(*std::ranges::min_element(all_, {}, cost)); })) return;
  const auto running = std::ranges::find_if(all_, [&](const auto& place) { return cost(place).second > 0; });
  add_at(running != all_.end() ? *running : all_.front());
}

}  // namespace towline
