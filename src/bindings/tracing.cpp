#include "bindings/tracing.h"

#include <nanobind/stl/string_view.h>

#include "bindings/courier.h"
#include "bindings/gil.h"
#include "bindings/results.h"

namespace nb = nanobind;

namespace towline::bindings::tracing {
namespace {

// Python makes spans far more slowly than small transfers end. Past this many that wait, they are dropped.
constexpr std::int64_t kMostQueuedSpans = 4096;

std::atomic<std::int64_t> queued_spans = 0;
thread_local const Caller* current_caller = nullptr;

std::int64_t nanoseconds(Span::Time time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

void emit(nb::handle context, const Span& span) {
  nb::list peers;
  nb::list phases;
  for (const std::string& peer : span.peers) peers.append(lenient_text(peer));
  for (const Span::Phase& phase : span.phases)
    phases.append(
        nb::make_tuple(static_cast<int>(phase.activity), nanoseconds(phase.began), nanoseconds(phase.ended)));
  const nb::object error =
      span.error ? nb::object(nb::make_tuple(name(span.error->code()), name(span.error->reason()),
                                             lenient_text(span.error->what())))
                 : nb::none();
  call_python(
      "towline.tracing", "_emit", context,
      nb::make_tuple(span.operation, lenient_text(span.key), lenient_text(span.group), peers, span.route,
                     span.bytes, nanoseconds(span.began), nanoseconds(span.ended), phases, error));
}

// Needs the GIL. Null if the caller's trace is not sampled.
SpanSink sink_for_caller() {
  nb::object found = call_python("towline.tracing", "_context");
  if (found.is_none()) return nullptr;
  const std::shared_ptr<PyObject> context(
      found.release().ptr(), [](PyObject* last) { courier::release([last] { Py_DECREF(last); }); });
  return [context](Span span) {
    if (queued_spans >= kMostQueuedSpans) return;
    courier::defer([context, span = std::move(span)] {
      --queued_spans;
      try {
        emit(context.get(), span);
      } catch (nb::python_error& error) {
        error.discard_as_unraisable("tracing for Towline");
      }
    });
    ++queued_spans;
  };
}

}  // namespace

void Caller::enter() {
  sink_ = sink_for_caller();
  outer_ = std::exchange(current_caller, this);
  has_entered_ = true;
}

void Caller::leave() { current_caller = outer_; }

SpanSink start() {
  if (!is_on.load(std::memory_order_relaxed)) return nullptr;
  if (has_gil()) return sink_for_caller();
  return current_caller != nullptr ? current_caller->sink_ : nullptr;
}

void define(nb::module_& module) {
  module.def("set_tracing", [](bool on) { is_on = on; });
}

}  // namespace towline::bindings::tracing
