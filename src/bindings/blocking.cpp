#include "bindings/blocking.h"

#include <pthread.h>

#include <atomic>

#include "base/error.h"

namespace towline::bindings {
namespace {

// Zero until it is known.
std::atomic<unsigned long> main_thread = 0;

void become_main_thread() { main_thread = PyThread_get_thread_ident(); }

}  // namespace

// Python runs pending calls on the thread that also runs the handlers. `threading.main_thread()` would be
// wrong under gevent, and where another thread was the first to import `threading`.
void find_main_thread() {
  ::pthread_atfork(nullptr, nullptr, become_main_thread);
  Py_AddPendingCall([](void* /*unused*/) { return become_main_thread(), 0; }, nullptr);
}

bool may_handle_signals() {
  const unsigned long known = main_thread;
  return known == 0 || known == PyThread_get_thread_ident();
}

void cancel_if_interrupted(const Op& op) {
  if (PyErr_Occurred() == nullptr && into_python(PyErr_CheckSignals) == 0) return;
  without_gil([&](const Interrupt& /*unused*/) { return op.cancel(); });  // Throws the handler's exception.
}

Item wait_for(const Op& op, std::optional<Seconds> timeout) {
  try {
    return without_gil([&](const Interrupt& interrupt) { return op.result(timeout, interrupt); });
  } catch (nanobind::python_error& error) {
    error.restore();
    cancel_if_interrupted(op);
    throw;
  } catch (const Error& error) {
    // The signal may have come after the last look.
    if (error.code() == Code::kPending) cancel_if_interrupted(op);
    throw;
  }
}

}  // namespace towline::bindings
