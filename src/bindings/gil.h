// While Python shuts down, it ends a daemon thread that asks for the GIL by unwinding its stack, which aborts
// the process at the first C++ frame that cannot pass the unwinding on. With these, such a thread sleeps.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>

namespace towline::bindings {

/// For a call that takes the GIL, or runs Python code, which may let go of it.
template <class Call>
auto into_python(const Call& call) {
  try {
    return call();
  } catch (...) {
    if (std::current_exception()) throw;  // The unwinding is no C++ exception.
    while (true) ::pause();
  }
}

inline void take_gil(PyThreadState* state) {
  into_python([state] { PyEval_RestoreThread(state); });
}

/// `module.function(arguments...)`, for one that is written in Python.
template <class... Objects>
nanobind::object call_python(const char* module, const char* function, const Objects&... arguments) {
  PyObject* result = into_python([&]() -> PyObject* {
    PyObject* imported = PyImport_ImportModule(module);
    PyObject* callable = imported == nullptr ? nullptr : PyObject_GetAttrString(imported, function);
    Py_XDECREF(imported);
    PyObject* value =
        callable == nullptr ? nullptr : PyObject_CallFunctionObjArgs(callable, arguments.ptr()..., nullptr);
    Py_XDECREF(callable);
    return value;
  });
  if (result == nullptr) throw nanobind::python_error();
  return nanobind::steal(result);
}

}  // namespace towline::bindings
