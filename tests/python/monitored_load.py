"""A known load for Prometheus to scrape. It starts after a line of input, and ends with the input."""

import contextlib
import sys
from types import SimpleNamespace

import towline
from towline.integrations._counts import ENCODER, HELD_BLOCKS, KV, Tally

MIB = 1 << 20

with (
    towline.Node(pool="8MiB", store=True) as source,
    towline.Node(pool="8MiB") as near,
    towline.Node(pool=0, transport="tcp") as far,
):
    engine = SimpleNamespace(
        model_config=SimpleNamespace(served_model_name="model"),
        parallel_config=SimpleNamespace(data_parallel_index=0),
    )
    tallies = {Tally(table, engine): table for table in (ENCODER, KV)}
    next(iter(tallies)).show(*HELD_BLOCKS, lambda: 7)
    print(source.address, near.address, flush=True)
    sys.stdin.readline()

    for _ in range(4):
        push = source.push(near.address, "key", bytes(MIB), content="content")
        near.take("key")
        push.result()
    near.take("from outside")
    source.keep("entry", bytes(2 * MIB))
    for key in ("entry", "entry", "entry", "absent"):
        with contextlib.suppress(towline.NotFound):
            far.get(source.address, key, out=bytearray(2 * MIB), timeout=0)
    unread = source.put("unread", bytes(2 * MIB), ttl=3600)
    waiting = source.put_async("too large for now", bytes(7 * MIB), timeout=3600)
    # The connectors need vLLM, so each of their counts is raised here, by its place in its table.
    for tally, table in tallies.items():
        tally.add(**{name: place for place, name in enumerate(table.counts, 1)})
    print("done", flush=True)
    sys.stdin.read()
