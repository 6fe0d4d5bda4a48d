"""The processes that handle many items at once, or many peers. No two items hold the same bytes."""

import gc
import resource
import time
from collections.abc import Mapping, Sequence
from typing import Any

import towline
from benchmarks import memory, routes
from benchmarks.errors import BenchmarkError
from benchmarks.growth import ITEM_BYTES, PEER_BYTES
from benchmarks.meter import Metered
from benchmarks.workloads import Move

_PATIENCE = 100


def _rows(count: int, size: int) -> list[memory.Bytes]:
    whole = memory.ordinary(count * size)
    memory.fill(whole)
    return list(whole.reshape(count, size))


def _check(rows: Sequence[memory.Bytes]) -> int:
    return sum(memory.check(row, [Move(at * row.size, 0, row.size)]) for at, row in enumerate(rows))


def _wait(ops: list[towline.Op]) -> list[Any]:
    return [op.result() for op in ops]


class _Side(Metered):
    def __init__(self, options: Mapping[str, Any], count: int) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._options = {"peer_timeout": _PATIENCE, **options}
        self._keys = [str(number) for number in range(count)]
        # The collector's passes over the benchmark's own lists are no cost of Towline's.
        gc.disable()


class Sender(_Side):
    def __init__(self, options: Mapping[str, Any], count: int) -> None:
        super().__init__(options, count)
        self._node = towline.Node(pool=0, **self._options)
        self._items = dict(zip(self._keys, _rows(count, ITEM_BYTES), strict=True))

    def address(self) -> str:
        return self._node.address

    def put_all(self) -> None:
        self._offers = [self._node.put(key, item, copy=False) for key, item in self._items.items()]

    def push_all(self, receiver: str) -> None:
        _wait(self._offers)
        self._offers.clear()
        items = self._items.items()
        _wait([self._node.push(receiver, key, item, copy=False, timeout=_PATIENCE) for key, item in items])


class Receiver(_Side):
    def __init__(self, options: Mapping[str, Any], count: int) -> None:
        super().__init__(options, count)
        self._node = towline.Node(pool=2 * count * ITEM_BYTES, **self._options)
        self._transport = options.get("transport", "shm")
        self._batches: list[list[towline.Tensor]] = []

    def address(self) -> str:
        return self._node.address

    def get_all(self, sender: str) -> None:
        self._batches.append(
            _wait([self._node.get_async(sender, key, timeout=_PATIENCE) for key in self._keys])
        )

    def take_all(self) -> None:
        self._batches.append([self._node.take(key) for key in self._keys])

    def check(self) -> int:
        received = self._node.stats()["bytes_received"]
        if received[self._transport] != sum(received.values()):
            raise BenchmarkError(f"received {received}, and not all over {self._transport}")
        batches, self._batches = self._batches, []
        return sum(_check([tensor.numpy() for tensor in batch]) for batch in batches)


class Server(_Side):
    def __init__(self, options: Mapping[str, Any], count: int) -> None:
        super().__init__(options, count)
        self._node = towline.Node(pool=count * PEER_BYTES, **self._options)
        self._items = _rows(count, PEER_BYTES)

    def offer_all(self) -> str:
        """Returns the address, once the peers of the round before have gone."""
        while self._node.stats()["sessions"]:
            time.sleep(0.01)
        time.sleep(0.1)  # For their threads to end.
        for key, item in zip(self._keys, self._items, strict=True):
            self._node.put(key, item, copy=False)
        return self._node.address

    def check(self, route: str) -> int:
        routes.confirm_route(self._node.stats(), route)
        return _check([self._node.take(key).numpy() for key in self._keys])


class Crowd(_Side):
    """Each peer is a node of its own, and a new one in each round."""

    def __init__(self, options: Mapping[str, Any], count: int) -> None:
        super().__init__(options, count)
        self._items, self._outs = _rows(count, PEER_BYTES), _rows(count, PEER_BYTES)
        self._nodes: list[towline.Node] = []

    def renew(self) -> None:
        self._nodes = [towline.Node(pool=0, **self._options) for _ in self._keys]
        for out in self._outs:
            out.fill(0)

    def exchange(self, server: str) -> None:
        ops = []
        for node, key, item, out in zip(self._nodes, self._keys, self._items, self._outs, strict=True):
            ops.append(node.get_async(server, key, out=out, timeout=_PATIENCE))
            ops.append(node.push(server, key, item, copy=False, timeout=_PATIENCE))
        _wait(ops)

    def check(self, route: str) -> int:
        while self._nodes:
            with self._nodes.pop() as node:
                routes.confirm_route(node.stats(), route)
        return _check(self._outs)
