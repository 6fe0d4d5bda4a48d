"""A request's encoder outputs show under its id, and their transfers in its trace."""

import pytest

from ec.checks import TOKEN_BYTES, assert_delivered, started
from ec.proxy import ask, encode
from spans import TRACING, await_transfers, new_trace_id


@pytest.mark.parametrize("way", ["push", "get"])
def test_a_push_or_a_pull_joins_the_trace(instance, way):
    encoder, consumer = started(instance("producer", **TRACING), instance("consumer", **TRACING))
    trace_id, images = new_trace_id(), {"cat": 256}
    for one in encoder, consumer:
        one.begin_trace(trace_id)
    sent, params = encode(encoder, images, consumer.address if way == "push" else None)
    if way == "get":
        ((held,),) = [stats["groups"] for stats in encoder.node_stats()]
        assert (held["items"], held["bytes"]) == (1, 256 * TOKEN_BYTES)
    assert_delivered(sent, ask(consumer, images, params))
    (span,) = await_transfers(encoder if way == "push" else consumer)
    assert (span["name"], span["trace"]) == (f"towline.{way}", trace_id)
    assert (span["towline.route"], span["towline.bytes"]) == ("mapped", 256 * TOKEN_BYTES)
    assert span["towline.group"]
