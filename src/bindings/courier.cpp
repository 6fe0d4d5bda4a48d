#include "bindings/courier.h"

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

namespace towline::bindings::courier {
namespace {

struct Queue {
  std::mutex mutex;
  std::condition_variable filled;
  std::vector<std::function<void()>> tasks;
  bool stopped = false;
};

// Never destroyed, as threads may outlive statics. A forked child starts afresh, as the lock may be held.
Queue* queue() {
  static Queue* current = [] {
    ::pthread_atfork(nullptr, nullptr, [] { current = new Queue; });
    return new Queue;
  }();
  return current;
}

}  // namespace

void defer(std::function<void()> task) {
  const std::lock_guard lock(queue()->mutex);
  queue()->tasks.push_back(std::move(task));
  queue()->filled.notify_one();
}

void drain() {
  while (true) {
    std::unique_lock lock(queue()->mutex);
    const auto tasks = std::exchange(queue()->tasks, {});
    lock.unlock();
    if (tasks.empty()) return;
    for (const auto& task : tasks) task();
  }
}

bool wait() {
  std::unique_lock lock(queue()->mutex);
  queue()->filled.wait(lock, [] { return queue()->stopped || !queue()->tasks.empty(); });
  return !queue()->stopped;
}

void stop() {
  const std::lock_guard lock(queue()->mutex);
  queue()->stopped = true;
  queue()->filled.notify_all();
}

void run_with_gil(std::function<void()> task) {
  // PyGILState_Check says yes to all threads once a subinterpreter has existed, or Python has shut down.
  const PyThreadState* own = PyGILState_GetThisThreadState();
  if (own == nullptr || own != _PyThreadState_UncheckedGet()) return defer(std::move(task));
  const nanobind::error_scope keep_pending_exception;
  task();
}

}  // namespace towline::bindings::courier
