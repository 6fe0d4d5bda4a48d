"""OpenTelemetry spans for transfers. It needs the extra `towline[tracing]`.

Each transfer becomes a child of the span that was current when it was called. Its own children say where its
time went. docs/operations/tracing.md lists the names and the attributes.
"""

from typing import Any

try:
    from opentelemetry import context, trace
except ImportError as error:
    raise ImportError("towline.tracing needs OpenTelemetry: pip install 'towline[tracing]'") from error

from towline import _core

__all__ = ["disable", "enable"]

# In the order of `Span::Activity`.
_PHASES = "towline.wait_for_peer", "towline.wait_for_room", "towline.wait_for_gpu", "towline.copy"

_tracer: trace.Tracer
_traces_roots = True


def enable(tracer_provider: trace.TracerProvider | None = None, *, roots: bool = True) -> None:
    """Makes a span for each transfer that this process starts from now on, on any node.

    Args:
        tracer_provider: Where the spans go. The default is OpenTelemetry's global provider.
        roots: Whether a transfer that is called outside any trace starts a trace of its own.
    """
    global _tracer, _traces_roots
    _tracer, _traces_roots = trace.get_tracer("towline", _core.VERSION, tracer_provider), roots
    _core.set_tracing(True)


def disable() -> None:
    """Makes no spans for the transfers that start from now on."""
    _core.set_tracing(False)


def _context() -> object:
    """The core calls this as a transfer starts. None means that the transfer gets no span."""
    current = context.get_current()
    parent = trace.get_current_span(current).get_span_context()
    return current if (parent.trace_flags.sampled if parent.is_valid else _traces_roots) else None


def _emit(parent: Any, record: tuple[Any, ...]) -> None:
    """The courier calls this once the transfer has ended."""
    operation, key, group, peers, route, size, began, ended, phases, error = record
    known = {"key": key, "group": group, "peer": ",".join(peers), "route": route}
    attributes = {f"towline.{name}": value for name, value in known.items() if value} | {
        "towline.bytes": size
    }
    span = _tracer.start_span(f"towline.{operation}", parent, attributes=attributes, start_time=began)
    if span.is_recording():
        within = trace.set_span_in_context(span, parent)
        for activity, start, end in phases:
            _tracer.start_span(_PHASES[activity], within, start_time=start).end(end)
        if error:
            name, reason, message = error
            span.set_attributes({"error.type": name, "towline.reason": reason})
            span.set_status(trace.StatusCode.ERROR, message)
    span.end(ended)
