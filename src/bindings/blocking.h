// Waiting without the GIL, and Ctrl-C.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <optional>
#include <type_traits>

#include "bindings/gil.h"
#include "towline/op.h"
#include "towline/options.h"

namespace towline::bindings {

/// Starts to find out which thread runs Python's signal handlers.
void find_main_thread();
/// False if this is known to be another thread.
bool may_handle_signals();

/// Runs `work(interrupt)` without the GIL. The interrupt runs Python's signal handlers, and an exception from
/// one of them, such as KeyboardInterrupt, takes the place of the work's own result.
template <class Work>
  requires(!std::is_void_v<std::invoke_result_t<const Work&, Interrupt>>)
auto without_gil(const Work& work) {
  PyThreadState* state = PyEval_SaveThread();
  const auto run_handlers = [&state] {
    take_gil(state);
    const bool raised = PyErr_Occurred() != nullptr || into_python(PyErr_CheckSignals) != 0;
    state = PyEval_SaveThread();
    return raised;
  };
  std::exception_ptr thrown;
  std::optional<decltype(work(Interrupt()))> result;
  try {
    result = work(may_handle_signals() ? Interrupt(run_handlers) : Interrupt());
  } catch (...) {
    thrown = std::current_exception();
  }
  take_gil(state);
  if (PyErr_Occurred() != nullptr) throw nanobind::python_error();
  if (!result) std::rethrow_exception(thrown);
  return std::move(*result);
}

template <class Work>
  requires std::is_void_v<std::invoke_result_t<const Work&, Interrupt>>
void without_gil(const Work& work) {
  without_gil([&](const Interrupt& interrupt) {
    work(interrupt);
    return true;
  });
}

/// Runs the signal handlers once more. If one of them raises, now or earlier in this call, `op` has been
/// cancelled and its buffers are free when the exception leaves.
void cancel_if_interrupted(const Op& op);

/// `op.result(timeout)`, which an exception from a signal handler turns into a cancel.
Item wait_for(const Op& op, std::optional<Seconds> timeout);

/// Runs `start(interrupt)` without the GIL. An exception from a signal handler would keep the operation from
/// the caller, and so cancels it.
template <class Start>
Op start_without_gil(const Start& start) {
  std::optional<Op> op;
  try {
    without_gil([&](const Interrupt& interrupt) { op = start(interrupt); });
  } catch (nanobind::python_error& error) {
    if (!op) throw;
    error.restore();
  }
  cancel_if_interrupted(*op);  // NOLINT(bugprone-unchecked-optional-access): `start` has returned.
  return *op;                  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace towline::bindings
