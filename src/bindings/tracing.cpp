#include "bindings/tracing.h"

#include <nanobind/stl/string_view.h>

#include <atomic>
#include <condition_variable>
#include <deque>

#include "base/per_process.h"
#include "bindings/blocking.h"
#include "bindings/courier.h"
#include "bindings/results.h"

namespace nb = nanobind;

namespace towline::bindings::tracing {
namespace {

// Python makes spans far more slowly than small transfers end. Past this many that wait, they are dropped.
constexpr std::size_t kMostQueuedSpans = 4096;

using Traceable = std::pair<std::shared_ptr<PyObject>, Span>;

// It has a thread of its own in Python, as an exporter on the courier would hold up coroutines.
struct Backlog {
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<Traceable> spans;
  /// That thread has taken one, and has not come back for the next.
  bool is_busy = false;
};

std::atomic<bool> is_on = false;
thread_local const Caller* current_caller = nullptr;

void enqueue(const std::shared_ptr<PyObject>& context, Span span) {
  auto& backlog = per_process<Backlog>();
  const std::lock_guard lock(backlog.mutex);
  if (backlog.spans.size() < kMostQueuedSpans) backlog.spans.emplace_back(context, std::move(span));
  backlog.filled.notify_one();
}

Traceable dequeue() {
  auto& backlog = per_process<Backlog>();
  std::unique_lock lock(backlog.mutex);
  backlog.is_busy = false;
  backlog.filled.wait(lock, [&] { return !backlog.spans.empty(); });
  Traceable next = std::move(backlog.spans.front());
  backlog.spans.pop_front();
  backlog.is_busy = true;
  return next;
}

bool has_backlog() {
  auto& backlog = per_process<Backlog>();
  const std::lock_guard lock(backlog.mutex);
  return backlog.is_busy || !backlog.spans.empty();
}

std::int64_t nanoseconds(Span::Time time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

nb::tuple next_span() {
  const auto [context, span] = without_gil([](const Interrupt& /*unused*/) { return dequeue(); });
  nb::list peers;
  nb::list phases;
  for (const std::string& peer : span.peers) peers.append(lenient_text(peer));
  for (const Span::Phase& phase : span.phases)
    phases.append(
        nb::make_tuple(static_cast<int>(phase.activity), nanoseconds(phase.began), nanoseconds(phase.ended)));
  nb::object error = nb::none();
  if (span.error)
    error = nb::make_tuple(name(span.error->code()), name(span.error->reason()),
                           lenient_text(span.error->what()));
  return nb::make_tuple(nb::handle(context.get()), span.operation, lenient_text(span.key),
                        lenient_text(span.group), peers, span.route, span.bytes, nanoseconds(span.began),
                        nanoseconds(span.ended), phases, error);
}

// Null if the caller's trace is not sampled.
SpanSink sink_for_caller() {
  nb::object found = call_python("towline.tracing", "_context");
  if (found.is_none()) return nullptr;
  const auto release = [](PyObject* last) { courier::release([last] { Py_DECREF(last); }); };
  return std::bind_front(enqueue, std::shared_ptr<PyObject>(found.release().ptr(), release));
}

}  // namespace

Caller::Caller() {
  if (!is_on.load(std::memory_order_relaxed)) return;
  sink_ = sink_for_caller();
  if (sink_) outer_ = std::exchange(current_caller, this);
}

Caller::~Caller() {
  if (sink_) current_caller = outer_;
}

SpanSink start() {
  return is_on.load(std::memory_order_relaxed) && current_caller != nullptr ? current_caller->sink_ : nullptr;
}

void define(nb::module_& module) {
  module.def("set_tracing", [](bool on) { is_on = on; });
  module.def("next_span", next_span);
  module.def("has_queued_spans", has_backlog);
}

}  // namespace towline::bindings::tracing
