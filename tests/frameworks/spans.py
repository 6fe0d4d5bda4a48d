"""An instance's spans, from OpenTelemetry's real SDK."""

import uuid

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness import wait_for

# Nothing is sent there: `Traced` takes the place of vLLM's exporter.
TRACING = {"otlp_traces_endpoint": "127.0.0.1:4317"}


class Traced:
    """For an instance, whose later requests then belong to a new trace."""

    trace_headers = None

    def begin_trace(self, trace_id):
        self._spans, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(self._spans))
        trace.set_tracer_provider(provider)
        self.trace_headers = trace_id and {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}

    def spans(self):
        return [
            {"name": span.name, "trace": f"{span.context.trace_id:032x}", **span.attributes}
            for span in self._spans.get_finished_spans()
        ]


def new_trace_id():
    return uuid.uuid4().hex


def await_transfers(instance):
    """The spans of whole transfers, once there is one."""
    return wait_for(lambda: [span for span in instance.spans() if "towline.bytes" in span], "a span")
