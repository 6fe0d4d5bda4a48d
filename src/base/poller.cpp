#include "base/poller.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>

namespace towline {
namespace {

constexpr std::uint64_t kWaker = 0;

}  // namespace

Signal::Signal() : fd_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!fd_) fail_errno(Code::kUnavailable, "cannot create an eventfd");
}

void Signal::raise() const { ::eventfd_write(fd(), 1); }

void Signal::clear() const {
  eventfd_t count = 0;
  ::eventfd_read(fd(), &count);
}

Poller::Poller() : epoll_(::epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) fail_errno(Code::kUnavailable, "cannot create an epoll instance");
  watch(waker_.fd(), kWaker);
}

void Poller::watch(int fd, std::uint64_t id, bool for_writing) const {
  epoll_event event{.events = for_writing ? EPOLLIN | EPOLLOUT : EPOLLIN, .data = {.u64 = id}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, fd, &event) == 0) return;
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0) return;
  fail_errno(Code::kUnavailable, "cannot watch a socket");
}

void Poller::forget(int fd) const { ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

std::vector<std::uint64_t> Poller::collect(int timeout_ms, std::size_t most) const {
  std::array<epoll_event, kMostIds> events;
  const int count =
      ::epoll_wait(epoll_.get(), events.data(), static_cast<int>(std::min(most, kMostIds)), timeout_ms);
  std::vector<std::uint64_t> ids(static_cast<std::size_t>(std::max(count, 0)));
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = events[i].data.u64;
  return ids;
}

std::vector<std::uint64_t> Poller::wait(Time deadline, std::size_t most) const {
  auto ids = collect(milliseconds_until(deadline), most);
  if (std::erase(ids, kWaker) > 0) waker_.clear();
  return ids;
}

void Poller::doze(Time deadline) const {
  const auto left = std::chrono::nanoseconds(std::max(deadline - Clock::now(), Duration::zero())).count();
  const timespec span{.tv_sec = left / std::nano::den, .tv_nsec = left % std::nano::den};
  pollfd asked{waker_.fd(), POLLIN, 0};
  if (::ppoll(&asked, 1, &span, nullptr) > 0) waker_.clear();
}

std::vector<std::uint64_t> Poller::peek() const {
  auto ids = collect(0, kMostIds);
  std::erase(ids, kWaker);
  return ids;
}

bool await_ready(int fd, bool for_writing, Time deadline, const Interrupt& interrupt) {
  constexpr Duration kLongestWait = std::chrono::milliseconds(50);
  pollfd asked{fd, static_cast<short>(for_writing ? POLLOUT : POLLIN), 0};
  if (::poll(&asked, 1, milliseconds_until(std::min(deadline, Clock::now() + kLongestWait))) > 0) return true;
  if (interrupt && interrupt()) fail(Code::kCancelled, Reason::kByCaller, "interrupted");
  return false;
}

}  // namespace towline
