#include "base/event_poller.h"

#include <condition_variable>
#include <list>
#include <mutex>

#include "base/backoff.h"
#include "base/per_process.h"
#include "base/threads.h"

namespace towline::event_poller {
namespace {

constexpr Duration kLinger = std::chrono::seconds(1);

struct Polled {
  std::mutex mutex;
  std::condition_variable added;
  std::list<std::function<bool()>> fresh;
  bool has_thread = false;
};

Polled& polled() { return per_process<Polled>(); }

void poll_all(Polled& here) {
  std::list<std::function<bool()>> looks;
  for (Backoff backoff;;) {
    std::unique_lock lock(here.mutex);
    const Duration pause = looks.empty() ? kLinger : backoff.next();
    if (pause > Duration::zero()) here.added.wait_for(lock, pause, [&] { return !here.fresh.empty(); });
    if (!here.fresh.empty()) backoff.reset();
    looks.splice(looks.end(), here.fresh);
    here.has_thread = !looks.empty();
    if (!here.has_thread) return;
    lock.unlock();
    looks.remove_if([](const auto& look) { return look(); });
    std::this_thread::yield();
  }
}

}  // namespace

void watch(std::function<bool()> look) {
  Polled& here = polled();
  const std::lock_guard lock(here.mutex);
  if (!here.has_thread) Threads().spawn("towline-events", [&here] { poll_all(here); });
  here.has_thread = true;
  here.fresh.push_back(std::move(look));
  here.added.notify_one();
}

}  // namespace towline::event_poller
