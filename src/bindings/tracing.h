// Passes the spans of transfers to Python, each with the trace context that its caller had.
#pragma once

#include <nanobind/nanobind.h>

#include "towline/trace.h"

namespace towline::bindings::tracing {

/// Notes this thread's context for the transfers that it starts while this lives. That runs Python code,
/// which may throw, so it must come before anything else in a call.
class Caller {
 public:
  Caller();
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

 private:
  friend SpanSink start();

  SpanSink sink_;
  const Caller* outer_ = nullptr;
};

/// Marks each bound function that may start a transfer.
using Traced = nanobind::call_guard<Caller>;

/// For `Options::trace`.
SpanSink start();

void define(nanobind::module_& module);

}  // namespace towline::bindings::tracing
