"""A server, the peers whose calls to it are timed, and the peer that freezes."""

import gc
import os
import signal
import time
from collections.abc import Mapping
from typing import Any

import towline
from benchmarks import memory, routes
from benchmarks.frozen import BULK_BYTES, CALLS_PER_TURN, SMALL_BYTES, STALLED_BYTES
from benchmarks.meter import Metered
from benchmarks.workloads import Move

_OTHERS = 4
_QUEUED = [f"queued {number}" for number in range(4)]
_POOL_BYTES = 2 * CALLS_PER_TURN * BULK_BYTES
_FOR_EVER = 10**9


class _Party(Metered):
    def __init__(self, options: Mapping[str, Any], nodes: int, pool: int, source_bytes: int) -> None:
        # A peer that was dropped for its silence would no longer be in anybody's way.
        self._nodes = [towline.Node(pool=pool, peer_timeout=600, **options) for _ in range(nodes)]
        self._source = memory.ordinary(source_bytes)
        memory.fill(self._source)
        self._checked = 0
        gc.disable()

    def checked(self, route: str) -> int:
        for node in self._nodes:
            routes.confirm_route(node.stats(), route)
        return self._checked

    def _check(self, received: memory.Bytes, source: int = 0) -> None:
        self._checked += memory.check(received, [Move(source, 0, received.size)])


class Server(_Party):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options, 1, _POOL_BYTES, STALLED_BYTES)
        (self._node,) = self._nodes
        self._out = memory.ordinary(STALLED_BYTES)
        for size in SMALL_BYTES, BULK_BYTES, STALLED_BYTES:
            self._node.put(str(size), self._source[:size], copy=False, readers=_FOR_EVER, ttl=_FOR_EVER)

    def address(self) -> str:
        return self._node.address

    def expect_stall(self) -> None:
        """Fills the pool, so that the queued pushes get their room only after their sender has frozen."""
        self._hog = self._node.empty(_POOL_BYTES, "uint8")
        self._out.fill(0)
        self._large = self._node.take_async("large", out=self._out, timeout=600)

    def free_pool(self) -> None:
        del self._hog

    def is_held(self) -> bool:
        stats = self._node.stats()
        return bool(stats["leases"] and stats["gets"] >= len(_QUEUED))

    def take_pushes(self, count: int) -> None:
        for number in range(count):
            self._check(self._node.take(str(number)).numpy(), number * SMALL_BYTES)

    def take_stalled(self) -> None:
        self._check(self._large.result())
        for key in _QUEUED:
            self._check(self._node.take(key).numpy())


class Others(_Party):
    """They take turns, with one call at a time."""

    def __init__(self, options: Mapping[str, Any], server: str) -> None:
        super().__init__(options, _OTHERS, 0, CALLS_PER_TURN * SMALL_BYTES + BULK_BYTES)
        self._server = server
        self._out = memory.ordinary(BULK_BYTES)

    def time_calls(self, count: int) -> list[tuple[float, float, float]]:
        nodes = (self._nodes[number % _OTHERS] for number in range(count))
        return [
            (self._get(node, SMALL_BYTES), self._get(node, BULK_BYTES), self._push(node, number))
            for number, node in enumerate(nodes)
        ]

    def _get(self, node: towline.Node, size: int) -> float:
        out = self._out[:size]
        out.fill(0)
        started = time.perf_counter()
        node.get(self._server, str(size), out=out)
        seconds = time.perf_counter() - started
        self._check(out)
        return seconds

    def _push(self, node: towline.Node, number: int) -> float:
        item = self._source[number * SMALL_BYTES :][:BULK_BYTES]
        started = time.perf_counter()
        node.push(self._server, str(number), item, copy=False).result()
        return time.perf_counter() - started


class Sick(_Party):
    def __init__(self, options: Mapping[str, Any], server: str) -> None:
        super().__init__(options, 1, 0, STALLED_BYTES)
        self._server = server
        self._out = memory.ordinary(STALLED_BYTES)

    def freeze_in_mid_transfer(self) -> None:
        """Returns once the process has been resumed, and all has arrived."""
        (node,) = self._nodes
        items = dict.fromkeys(_QUEUED, self._source[:BULK_BYTES]) | {"large": self._source}
        self._out.fill(0)
        with node.watch(self._server):
            ops = [node.push(self._server, key, item, copy=False, timeout=600) for key, item in items.items()]
            ops.append(node.get_async(self._server, str(STALLED_BYTES), out=self._out, timeout=600))
            while not (self._out[0] or ops[-1].done()):
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGSTOP)
            for op in ops:
                op.result()
        self._check(self._out)
