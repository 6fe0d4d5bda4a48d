#include "base/sentry.h"

#include <pthread.h>

#include <condition_variable>
#include <list>
#include <mutex>

#include "base/backoff.h"
#include "base/threads.h"

namespace towline::sentry {
namespace {

constexpr Duration kLinger = std::chrono::seconds(1);

struct Post {
  std::mutex mutex;
  std::condition_variable added;
  std::list<std::function<bool()>> fresh;
  bool is_manned = false;
};

// Never destroyed, as threads may outlive statics. A forked child starts afresh, as the lock may be held.
Post& post() {
  static Post* current = [] {
    ::pthread_atfork(nullptr, nullptr, [] { current = new Post; });
    return new Post;
  }();
  return *current;
}

void stand(Post& here) {
  std::list<std::function<bool()>> looks;
  for (Backoff backoff;;) {
    std::unique_lock lock(here.mutex);
    const Duration pause = looks.empty() ? kLinger : backoff.next();
    if (pause > Duration::zero()) here.added.wait_for(lock, pause, [&] { return !here.fresh.empty(); });
    if (!here.fresh.empty()) backoff.reset();
    looks.splice(looks.end(), here.fresh);
    here.is_manned = !looks.empty();
    if (!here.is_manned) return;
    lock.unlock();
    looks.remove_if([](const auto& look) { return look(); });
    std::this_thread::yield();
  }
}

}  // namespace

void watch(std::function<bool()> look) {
  Post& here = post();
  const std::lock_guard lock(here.mutex);
  if (!here.is_manned) Threads().spawn("towline-sentry", [&here] { stand(here); });
  here.is_manned = true;
  here.fresh.push_back(std::move(look));
  here.added.notify_one();
}

}  // namespace towline::sentry
