#include "bindings/courier.h"

#include <nanobind/nanobind.h>
#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "base/per_process.h"
#include "bindings/gil.h"

namespace towline::bindings::courier {
namespace {

using Tasks = std::vector<std::function<void()>>;

struct Queue {
  std::mutex mutex;
  std::condition_variable filled;
  Tasks releases;
  Tasks calls;
  bool stopped = false;
  bool is_resting = false;
};

thread_local bool is_courier = false;

Queue& queue() { return per_process<Queue>(); }

void add(Tasks Queue::* kind, std::function<void()> task) {
  const std::lock_guard lock(queue().mutex);
  (queue().*kind).push_back(std::move(task));
  if (kind == &Queue::calls || !queue().is_resting) queue().filled.notify_one();
}

// False if there was none.
bool run_all(Tasks Queue::* kind) {
  std::unique_lock lock(queue().mutex);
  const Tasks tasks = std::exchange(queue().*kind, {});
  lock.unlock();
  for (const auto& task : tasks) into_python(task);
  return !tasks.empty();
}

// False once the courier has been stopped and nothing is left.
bool await_tasks() {
  const auto has_tasks = [] { return !queue().releases.empty() || !queue().calls.empty(); };
  std::unique_lock lock(queue().mutex);
  // Releases that follow each other closely share one wake-up, and one turn with the GIL.
  queue().is_resting = true;
  queue().filled.wait_for(lock, std::chrono::milliseconds(1),
                          [] { return queue().stopped || !queue().calls.empty(); });
  queue().is_resting = false;
  queue().filled.wait(lock, [&] { return queue().stopped || has_tasks(); });
  return has_tasks();
}

}  // namespace

void defer(std::function<void()> call) { add(&Queue::calls, std::move(call)); }

void release(std::function<void()> deleter) {
  // PyGILState_Check says yes to all threads once a subinterpreter has existed, or Python has shut down.
  const PyThreadState* own = PyGILState_GetThisThreadState();
#if PY_VERSION_HEX >= 0x030D0000
  const PyThreadState* running = PyThreadState_GetUnchecked();
#else
  const PyThreadState* running = _PyThreadState_UncheckedGet();
#endif
  if (own == nullptr || own != running) return add(&Queue::releases, std::move(deleter));
  const nanobind::error_scope keep_pending_exception;
  into_python(deleter);
}

void finish_releases() {
  const nanobind::error_scope keep_pending_exception;
  while (run_all(&Queue::releases)) {
  }
}

void run() {
  is_courier = true;
  while (true) {
    PyThreadState* state = PyEval_SaveThread();
    const bool has_tasks = await_tasks();
    take_gil(state);
    if (!has_tasks) return;
    finish_releases();
    run_all(&Queue::calls);
  }
}

void stop() {
  const std::lock_guard lock(queue().mutex);
  queue().stopped = true;
  queue().filled.notify_all();
}

bool has_stopped() {
  const std::lock_guard lock(queue().mutex);
  return queue().stopped;
}

bool is_this_thread() { return is_courier; }

}  // namespace towline::bindings::courier
