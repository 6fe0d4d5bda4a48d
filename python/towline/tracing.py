"""OpenTelemetry spans for transfers. It needs the extra `towline[tracing]`.

Each transfer becomes a child of the span that was current when it was called. Its own children say where its
time went. docs/operations/tracing.md lists the names and the attributes.
"""

import atexit
import contextlib
import copy
import functools
import os
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, cast

try:
    from opentelemetry import context, propagate, trace
except ImportError as error:
    raise ImportError("towline.tracing needs OpenTelemetry: pip install 'towline[tracing]'") from error

from towline import _core
from towline._adapting import warn_once

__all__ = ["disable", "enable", "flush", "request"]

# In the order of `Span::Activity`.
_PHASES = "towline.wait_for_peer", "towline.wait_for_room", "towline.wait_for_gpu", "towline.copy"

_IN_REQUEST = context.create_key("towline-request")

_provider: trace.TracerProvider | None = None
_traces_roots = True
_thread: threading.Thread | None = None


def enable(tracer_provider: trace.TracerProvider | None = None, *, roots: bool = True) -> None:
    """Makes a span for each transfer that this process starts from now on, on any node.

    Args:
        tracer_provider: Where the spans go. The default is OpenTelemetry's global provider.
        roots: Whether a transfer outside any trace and any `request` starts a trace of its own.
    """
    global _provider, _traces_roots
    _provider, _traces_roots = tracer_provider, roots
    if _thread is None:
        _start_thread()
    _core.set_tracing(True)
    # Registered anew, so that it runs before the provider shuts down.
    atexit.unregister(flush)
    atexit.register(flush)


def disable() -> None:
    """Makes no spans for the transfers that start from now on."""
    _core.set_tracing(False)


def flush(timeout: float = 5) -> None:
    """Waits until the spans of all ended transfers have reached the provider. The process's exit does so too.

    Args:
        timeout: The longest wait, in seconds.
    """
    deadline = time.monotonic() + timeout
    while _core.has_queued_spans() and time.monotonic() < deadline:
        time.sleep(0.001)


@contextlib.contextmanager
def request(headers: Mapping[str, str]) -> Iterator[None]:
    """Within this block, transfers join the trace that `headers` name, or else start their own.

    Args:
        headers: Those of a request from another process, such as `{"traceparent": "00-..."}`.
    """
    token = context.attach(context.set_value(_IN_REQUEST, True, propagate.extract(headers)))
    try:
        yield
    finally:
        context.detach(token)


def _context() -> object:
    """The core calls this as a transfer starts. None means that the transfer gets no span."""
    current = context.get_current()
    parent = trace.get_current_span(current).get_span_context()
    if parent.is_valid:
        return current if parent.trace_flags.sampled else None
    return current if _traces_roots or context.get_value(_IN_REQUEST, current) else None


def _enable_unless_chosen() -> None:
    """For TOWLINE_TRACING, which yields to what a program or a connector has set up."""
    if _thread is None:
        enable()


def _start_thread() -> None:
    global _thread
    _thread = threading.Thread(target=_emit_all, name="towline-spans", daemon=True)
    _thread.start()


def _emit_all() -> None:
    while True:
        try:
            _emit(_core.next_span())
        except Exception as error:  # From the program's provider, which may do better with the next.
            warn_once(f"A span was lost: {type(error).__name__}")


@functools.lru_cache(1)
def _tracer_of(provider: trace.TracerProvider) -> trace.Tracer:
    """The SDK draws ids from the module `random`, which vLLM seeds alike in all its processes."""
    tracer: Any = provider.get_tracer("towline", _core.VERSION)
    if type(getattr(tracer, "id_generator", None)).__name__ == "RandomIdGenerator":
        ids = tracer.id_generator = copy.copy(tracer.id_generator)
        ids.generate_span_id = lambda: secrets.randbits(64) or 1
        ids.generate_trace_id = lambda: secrets.randbits(128) or 1
    return cast(trace.Tracer, tracer)


def _emit(record: tuple[Any, ...]) -> None:
    parent, operation, key, group, peers, route, size, began, ended, phases, error = record
    known = {"key": key, "group": group, "peer": ",".join(peers), "route": route}
    attributes = {f"towline.{name}": value for name, value in known.items() if value} | {
        "towline.bytes": size
    }
    tracer = _tracer_of(_provider or trace.get_tracer_provider())
    span = tracer.start_span(f"towline.{operation}", parent, attributes=attributes, start_time=began)
    if span.is_recording():
        within = trace.set_span_in_context(span, parent)
        for activity, start, end in phases:
            tracer.start_span(_PHASES[activity], within, start_time=start).end(end)
        if error:
            name, reason, message = error
            span.set_attributes({"error.type": name, "towline.reason": reason})
            span.set_status(trace.StatusCode.ERROR, message)
    span.end(ended)


def _restart_in_child() -> None:
    if _thread is not None:
        _start_thread()


os.register_at_fork(after_in_child=_restart_in_child)
