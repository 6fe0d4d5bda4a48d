// towline._core: the C++ API with Python's types. The package around it adds nesting and asyncio.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <atomic>

#include "base/error.h"
#include "bindings/calls.h"
#include "bindings/courier.h"
#include "bindings/node.h"
#include "bindings/raw.h"
#include "bindings/results.h"
#include "bindings/settings.h"
#include "bindings/streams.h"
#include "bindings/tensors.h"
#include "bindings/tracing.h"

namespace nb = nanobind;

namespace towline::bindings {
namespace {

// The thread that closes the nodes as Python exits; zero until then.
std::atomic<unsigned long> exiting_thread = 0;

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A daemon thread whose call was ended by the exit has nothing to report, and SystemExit ends it quietly.
    const unsigned long exiting = exiting_thread;
    if (exiting != 0 && exiting != PyThread_get_thread_ident() && !courier::is_this_thread()) {
      return PyErr_SetNone(PyExc_SystemExit);
    }
    try {
      const nb::object exception = to_python(error);
      PyErr_SetObject(exception.type().ptr(), exception.ptr());
    } catch (nb::python_error& interrupt) {  // A signal handler has raised meanwhile.
      interrupt.restore();
    }
  }
}

nb::tuple result_of(const Op& op, std::optional<double> timeout, bool with_tensors) {
  Item item = wait_for(op, timeout ? std::optional(Seconds(*timeout)) : std::nullopt);
  courier::finish_releases();
  return to_python(std::move(item), with_tensors);
}

// Takes over the reference.
void defer_call(nb::handle held) {
  courier::defer([held] {
    if (!nb::steal(PyObject_CallNoArgs(held.ptr())).is_valid()) PyErr_WriteUnraisable(held.ptr());
    held.dec_ref();
  });
}

void call_when_done(const Op& op, nb::callable callback) {
  std::ignore = op.done();  // In a forked child this throws, before the callback is held.
  if (courier::has_stopped()) {
    fail(Code::kUnavailable, "Python is exiting, so nothing can call back or wake a task; use result()");
  }
  op.on_done([held = callback.release()] { defer_call(held); });
}

nb::list poll(const Watch& watch, double timeout) {
  nb::list events;
  for (const Event& event :
       without_gil([&](const Interrupt& interrupt) { return watch.poll(Seconds(timeout), interrupt); })) {
    events.append(to_python(event));
  }
  return events;
}

nb::list readers_of(const Op& op) {
  nb::list addresses;
  for (const std::string& address : without_gil([&](const Interrupt& /*unused*/) { return op.readers(); }))
    addresses.append(lenient_text(address));
  return addresses;
}

bool cancel_op(const Op& op) {
  const bool cancelled = without_gil([&](const Interrupt& /*unused*/) { return op.cancel(); });
  courier::finish_releases();
  return cancelled;
}

void define_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // Daemon threads hold their nodes past the end.
  error_classes();
  find_main_thread();
  nb::register_exception_translator(translate);
  define_tensor(module);
  define_imports(module);
  nb::class_<Op>(module, "Op")
      .def("done", &Op::done)
      .def("result", result_of, nb::arg().none(), nb::arg())
      .def("ranks", [](const Op& op) { return to_python(op.ranks()); })
      .def("cancelled_count", &Op::cancelled_count)
      .def("readers", readers_of)
      .def("copied", &Op::copied)
      .def("cancel", cancel_op)
      .def("give_back", give_back, nb::arg().none())
      .def("cancel_async", &Op::cancel_async)
      .def("set_ready", &Op::set_ready)
      .def("on_done", call_when_done);
  nb::class_<Watch>(module, "Watch")
      .def("poll", poll)
      .def("fileno", &Watch::fileno)
      .def("close", &Watch::close);
  define_streams(module);
  define_raw(module);
  define_node(module);
  define_settings(module);
  tracing::define(module);
  module.def("begin_exit", [] { exiting_thread = PyThread_get_thread_ident(); });
  module.def("run_courier", courier::run);
  module.def("call_on_courier", [](nb::callable callback) { defer_call(callback.release()); });
  module.def("stop_courier", courier::stop);
}

}  // namespace
}  // namespace towline::bindings

NB_MODULE(_core, module) { towline::bindings::define_module(module); }  // NOLINT: the macro is nanobind's.
