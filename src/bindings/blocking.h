#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>
#include <optional>

#include "towline/op.h"
#include "towline/options.h"

namespace towline::bindings {

/// While Python shuts down, it ends a daemon thread that asks for the GIL by unwinding its stack, which
/// aborts the process at the first C++ frame that cannot pass the unwinding on. Such a thread sleeps here
/// instead.
inline void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    while (true) ::pause();
  }
}

/// Runs `work(interrupt)` without the GIL. The interrupt runs Python's signal handlers, and an exception from
/// one of them, such as KeyboardInterrupt, takes the place of the work's own result.
template <class Work>
auto without_gil(const Work& work) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr thrown;
  std::optional<decltype(work(Interrupt()))> result;
  try {
    result = work(Interrupt([&state] {
      take_gil(state);
      const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
      state = PyEval_SaveThread();
      return raised;
    }));
  } catch (...) {
    thrown = std::current_exception();
  }
  take_gil(state);
  if (PyErr_Occurred() != nullptr) throw nanobind::python_error();
  if (!result) std::rethrow_exception(thrown);
  return std::move(*result);
}

/// An interrupt that also cancels `op`, so that its buffers are free when KeyboardInterrupt is raised.
inline Interrupt cancelling(const Op& op, const Interrupt& interrupt) {
  return [&op, &interrupt] {
    const bool interrupted = interrupt();
    if (interrupted) op.cancel();
    return interrupted;
  };
}

}  // namespace towline::bindings
