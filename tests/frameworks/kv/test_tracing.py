"""A request's KV transfer shows under its id, and in its trace."""

import pytest

from kv.router import FOR_PREFILL, assert_loaded, await_idle, await_outcome, prompt_of
from spans import TRACING, await_transfers, new_trace_id


@pytest.mark.parametrize("trace_id", [new_trace_id(), None], ids=["in a trace", "alone"])
def test_the_put_and_the_get_join_the_trace(instance, trace_id):
    prefiller, decoder, prompt = (
        instance("producer", **TRACING),
        instance("consumer", **TRACING),
        prompt_of(161),
    )
    for one in prefiller, decoder:
        one.begin_trace(trace_id)
    name = "a client's\nid" * 1000
    prefiller.submit(name, prompt, FOR_PREFILL)
    params = await_outcome(prefiller, name).params
    ((held,),) = [stats["groups"] for stats in prefiller.on_each_rank("node_stats")]
    assert held["group"].startswith(r"a client's\nid")

    decoder.submit("decode", prompt, params, 3)
    assert_loaded(await_outcome(decoder, "decode"))
    await_idle(prefiller, decoder)
    (put,), (get,) = await_transfers(prefiller), await_transfers(decoder)
    assert (put["name"], put["towline.group"], put["towline.bytes"]) == (
        "towline.put",
        held["group"],
        held["bytes"],
    )
    assert (get["name"], get["towline.group"], get["towline.bytes"]) == (
        "towline.get",
        "decode",
        held["bytes"],
    )
    assert "error.type" not in put | get
    assert get["towline.peer"].endswith(f":{prefiller.port}")
    assert put["trace"] == get["trace"] == trace_id if trace_id else put["trace"] != get["trace"]
