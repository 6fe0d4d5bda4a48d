// Passes the spans of transfers to Python, each with the trace context that its caller had.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>

#include "towline/trace.h"

namespace towline::bindings::tracing {

inline std::atomic<bool> is_on = false;

/// Notes this thread's context, for the transfers that it starts without the GIL while this lives.
class Caller {
 public:
  Caller() {
    if (is_on.load(std::memory_order_relaxed)) enter();
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() {
    if (has_entered_) leave();
  }

 private:
  friend SpanSink start();

  void enter();
  void leave();

  SpanSink sink_;
  const Caller* outer_ = nullptr;
  bool has_entered_ = false;
};

/// For `Options::trace`.
SpanSink start();

void define(nanobind::module_& module);

}  // namespace towline::bindings::tracing
