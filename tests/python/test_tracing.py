"""Spans, through OpenTelemetry's real SDK."""

import asyncio
import random
import signal
import threading
import time

import numpy as np
import pytest
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import towline
import towline.tracing
from support import KIB, MIB, PATIENCE, pattern, run_script, wait_until


class Recording:
    def __init__(self, sampler=None, **options):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider(sampler, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.request = provider.get_tracer("test").start_as_current_span
        towline.tracing.enable(provider, **options)

    def all(self, operation):
        return [span for span in self.exporter.get_finished_spans() if span.name == f"towline.{operation}"]

    def one(self, operation):
        wait_until(lambda: self.all(operation))
        (span,) = self.all(operation)
        return span

    def phases(self, span):
        """They must fill the span, in order and without a gap."""
        found = [one for one in self.exporter.get_finished_spans() if one.parent == span.context]
        starts, ends = [one.start_time for one in found], [one.end_time for one in found]
        assert [*starts, span.end_time] == [span.start_time, *ends] == sorted([span.start_time, *ends])
        return {one.name.removeprefix("towline."): one for one in found}


@pytest.fixture
def record():
    yield Recording
    towline.tracing.disable()


def facts(span):
    return {name.removeprefix("towline."): value for name, value in span.attributes.items()}


def test_a_get_that_waits_for_its_key_and_then_for_room(record, source, reader, path):
    spans, ballast = record(), reader.empty(30 * MIB, "uint8")
    with spans.request("request") as request:
        get = reader.get_async(source.address, "key", group="request-1")
    wait_until(lambda: source.stats()["waiting_readers"])
    offered = time.time_ns()
    put = source.put("key", pattern(4 * MIB))
    wait_until(lambda: reader.stats()["pool_waiters"])
    freed = time.time_ns()
    del ballast
    get.result(), put.result()

    span = spans.one("get")
    (route,) = reader.stats()["bytes_by_route"]
    assert (span.parent, span.status.status_code) == (request.context, StatusCode.UNSET)
    assert facts(span) == {
        "key": "key",
        "group": "request-1",
        "peer": source.address,
        "route": route,
        "bytes": 4 * MIB,
    }
    phases = spans.phases(span)
    assert list(phases) == ["wait_for_peer", "wait_for_room", "copy"]
    assert offered < phases["wait_for_room"].start_time < freed < phases["copy"].start_time

    span = spans.one("put")
    assert span.parent is None
    assert facts(span) == {"key": "key", "peer": reader.address, "route": route, "bytes": 4 * MIB}
    assert "copy" in spans.phases(span)


@pytest.mark.parametrize("size", [KIB, 4 * MIB])
@pytest.mark.parametrize("into", ["the pool", "out"])
def test_a_push_and_its_take(record, source, reader, path, size, into):
    spans = record()
    take = reader.take_async("key", out=np.empty(size, np.uint8) if into == "out" else None)
    source.push(reader.address, "key", pattern(size), group="request-2").result()
    take.result()
    (route,) = reader.stats()["bytes_by_route"]
    for operation, peer in ("push", reader), ("take", source):
        span = spans.one(operation)
        known = {"key": "key", "group": "request-2", "peer": peer.address, "route": route, "bytes": size}
        assert facts(span) == known
        assert size == KIB or {"wait_for_peer", "copy"} <= spans.phases(span).keys()


@pytest.mark.parametrize("size", [16, MIB])
def test_a_get_into_an_empty_pool_waits_for_no_room(record, source, reader, size):
    spans = record()
    for key in range(50):
        source.put(str(key), pattern(size))
        reader.get(source.address, str(key))
    towline.tracing.flush(PATIENCE)
    assert (len(spans.all("get")), spans.all("wait_for_room")) == (50, [])


def test_a_push_that_finds_no_room(record, source, reader):
    spans, ballast = record(), reader.empty(30 * MIB, "uint8")
    push = source.push(reader.address, "key", pattern(4 * MIB), copy=False)
    wait_until(lambda: reader.stats()["pool_waiters"])
    del ballast
    push.result()
    assert list(spans.phases(spans.one("push")))[:3] == ["wait_for_peer", "wait_for_room", "copy"]


def test_a_failure_is_in_the_span(record, source, reader):
    spans = record()
    with pytest.raises(towline.NotFound):
        reader.get(source.address, "a\nkey", timeout=0)
    span = spans.one("get")
    assert (span.status.status_code, span.status.description) == (
        StatusCode.ERROR,
        "the peer has no such key",
    )
    assert (facts(span)["error.type"], facts(span)["reason"]) == ("NotFound", "key_not_offered")
    assert list(spans.phases(span)) == ["wait_for_peer"]


def test_each_task_keeps_its_own_trace(record, source, reader):
    async def serve(key):
        with spans.request(key) as request:
            await asyncio.sleep(0)
            await reader.get_async(source.address, key)
        return request.context

    async def serve_all():
        return await asyncio.gather(*map(serve, "abc"))

    for key in "abc":
        source.put(key, key)
    spans = record()
    requests = dict(zip("abc", asyncio.run(serve_all()), strict=True))
    wait_until(lambda: len(spans.all("get")) == 3)
    assert {facts(span)["key"]: span.parent for span in spans.all("get")} == requests


def test_a_stream_and_its_large_chunks(record, source, reader):
    spans = record()
    with source.open_stream("key") as writer:
        writer.write(pattern(MIB))
    assert len(list(reader.read_stream(source.address, "key"))) == 1
    for operation in "open_stream", "read_stream":
        assert spans.one(operation).status.status_code == StatusCode.UNSET
    assert facts(spans.one("write_chunk"))["bytes"] == facts(spans.all("read_chunk")[0])["bytes"] == MIB


def test_reads_and_writes_of_a_drop_in(record, make_engine):
    one, other = make_engine(), make_engine()
    address, buffer = other.hold_pattern(KIB), one.hold_pattern(KIB)
    spans = record()
    for _ in range(5):  # All but the first reads need nothing of the peer.
        assert one.transfer_sync_read(other.address, buffer, address, KIB) == 0
    assert one.transfer_sync_write(other.address, buffer, address, KIB) == 0
    written = spans.one("write")
    assert len(spans.all("read")) == 5
    assert {(facts(span)["peer"], facts(span)["bytes"]) for span in (written, *spans.all("read"))} == {
        (other.address, KIB)
    }


@pytest.mark.parametrize("how", ["disabled", "not sampled", "outside a trace"])
def test_no_span_where_none_is_wanted(record, source, reader, how):
    spans = record(sampling.DEFAULT_OFF if how == "not sampled" else None, roots=how != "outside a trace")
    if how == "disabled":
        towline.tracing.disable()
    put = source.put("key", b"data")
    reader.get(source.address, "key")
    put.result()
    towline.tracing.flush()
    assert not spans.exporter.get_finished_spans()


def test_ids_neither_follow_nor_disturb_the_programs_seed(record, source, reader):
    spans = record()
    for count, key in enumerate("ab", 1):
        random.seed(0)
        seeded = random.getstate()
        source.put(key, pattern(MIB))
        reader.get(source.address, key)
        wait_until(lambda count=count: len(spans.all("get")) == len(spans.all("put")) == count)
        assert random.getstate() == seeded
    ids = [span.context.span_id for span in spans.exporter.get_finished_spans()]
    assert len(set(ids)) == len(ids)
    assert len({span.context.trace_id for span in spans.all("get") + spans.all("put")}) == 4


def test_headers_name_the_trace(record, source):
    spans = record(roots=False)
    with towline.tracing.request({"traceparent": f"00-{7:032x}-{9:016x}-01"}):
        source.put("joined", 1).cancel()
    with towline.tracing.request({"traceparent": "junk"}):
        source.put("alone", 1).cancel()
    with towline.tracing.request({"traceparent": f"00-{7:032x}-{9:016x}-00"}):
        source.put("not sampled", 1).cancel()
    with towline.tracing.request({}):
        source.put("last", 1).cancel()
    wait_until(lambda: len(spans.all("put")) == 3)
    joined, alone, last = spans.all("put")
    assert (joined.context.trace_id, joined.parent.span_id, alone.parent) == (7, 9, None)
    assert facts(last)["key"] == "last"


@pytest.mark.parametrize(("word", "printed"), [(" Yes", "True"), ("0", "False")])
def test_a_variable_turns_it_on_for_a_drop_in(monkeypatch, word, printed):
    script = """
        import threading
        from towline.compat.mooncake import TransferEngine
        TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        print(any(thread.name == "towline-spans" for thread in threading.enumerate()))
    """
    monkeypatch.setenv("TOWLINE_TRACING", word)
    assert run_script(script) == printed


def test_the_last_spans_are_exported_at_the_exit():
    script = """
        import towline, towline.tracing
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        exporter = export.ConsoleSpanExporter(formatter=lambda span: "x" * (span.name == "towline.put"))
        provider.add_span_processor(export.BatchSpanProcessor(exporter))
        towline.tracing.enable(provider)
        node = towline.Node(pool=0)
        for _ in range(200):
            node.put("key", 1, copy=False, group="all")
        node.cancel(group="all")
    """
    assert run_script(script) == "x" * 200


def test_ctrl_c_still_cancels(record, source, reader):
    record()
    get = reader.get_async(source.address, "key", timeout=PATIENCE)
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    alarm = threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGVTALRM])
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            alarm.start()
            get.result()
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
    assert get.done()


def test_a_stuck_exporter_holds_up_no_coroutine(record, source, reader):
    async def get_late():
        asyncio.get_running_loop().call_later(0.05, source.put, "late", "value")
        return await reader.get_async(source.address, "late")

    spans, is_stuck, freed = record(), threading.Event(), threading.Event()
    spans.exporter.export = lambda _: (is_stuck.set(), freed.wait(PATIENCE))
    try:
        source.put("first", "value")
        reader.get(source.address, "first")
        assert is_stuck.wait(PATIENCE)
        assert asyncio.run(asyncio.wait_for(get_late(), PATIENCE / 2)) == "value"
    finally:
        freed.set()


def test_towline_imports_nothing_of_it_until_asked():
    script = """
        import sys, towline
        towline.Node(pool=0).put("key", 1, copy=False).cancel()
        print(any(name.startswith("opentelemetry") for name in sys.modules))
        sys.modules["opentelemetry"] = None
        try:
            import towline.tracing
        except ImportError as error:
            print(error)
    """
    assert run_script(script) == "False\ntowline.tracing needs OpenTelemetry: pip install 'towline[tracing]'"
