"""Ties a transfer in a worker to its request, in `towline top` and in the request's trace."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from towline import tracing
from towline._text import printable, shortened


class Origin(NamedTuple):
    """The request that a transfer is for."""

    # Its id, which a client may have written, fit to be the `group` of a call.
    group: str | None = None
    # None unless vLLM traces. It is empty if the request has come without a trace.
    trace_headers: Mapping[str, str] | None = None

    @classmethod
    def of(cls, request: Any, vllm_config: Any) -> "Origin":
        headers = dict(request.trace_headers or {}) if _traces(vllm_config) else None
        return cls(printable(shortened(request.request_id, 200)), headers)

    def traced(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.trace_headers is None else tracing.request(self.trace_headers)


def trace_if_vllm_does(vllm_config: Any) -> None:
    """vLLM has given the process a tracer provider. Renewals of leases and the like get no spans."""
    if _traces(vllm_config):
        tracing.enable(roots=False)


def _traces(vllm_config: Any) -> bool:
    return vllm_config.observability_config.otlp_traces_endpoint is not None
