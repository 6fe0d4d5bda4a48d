"""The two processes of a pair whose pushes are timed. Items are numbered, and no two hold the same bytes."""

import gc
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import towline
from benchmarks.backlog import ITEM_BYTES
from benchmarks.errors import BenchmarkError
from benchmarks.workloads import MIB

_WORDS = np.arange(1, ITEM_BYTES // 8 + 1, dtype=np.uint64)
_IN_FLIGHT = 256
_SPARE_POOL = 16 * MIB


def _item(number: int) -> NDArray[np.uint64]:
    return _WORDS + np.uint64(number * _WORDS.size)


class Sender:
    def __init__(self, options: Mapping[str, Any], receiver: str) -> None:
        self._node = towline.Node(pool=_SPARE_POOL, **options)
        self._receiver = receiver
        self._pushed = 0
        # A collection would fall inside a timed push.
        gc.disable()

    def push_many(self, count: int) -> None:
        numbers = range(self._pushed, self._pushed + count)
        for at in range(0, count, _IN_FLIGHT):
            pushes = [
                self._node.push(self._receiver, str(n), _item(n)) for n in numbers[at : at + _IN_FLIGHT]
            ]
            for push in pushes:
                push.result()
        self._pushed += count

    def time_push(self) -> float:
        key, item = str(self._pushed), _item(self._pushed)
        self._pushed += 1
        started = time.perf_counter()
        self._node.push(self._receiver, key, item).result()
        return time.perf_counter() - started


class Receiver:
    def __init__(self, options: Mapping[str, Any], capacity: int) -> None:
        self._node = towline.Node(pool=capacity * ITEM_BYTES + _SPARE_POOL, delivery_ttl=3600, **options)
        self._transport = options.get("transport", "shm")
        self._taken = 0

    def address(self) -> str:
        return self._node.address

    def take_oldest(self, count: int) -> None:
        for number in range(self._taken, self._taken + count):
            if bytes(self._node.take(str(number))) != _item(number).tobytes():
                raise BenchmarkError(f"wrong bytes arrived in delivery {number}")
        self._taken += count

    def confirm_waiting(self, count: int) -> None:
        if (waiting := self._node.stats()["deliveries"]) != count:
            raise BenchmarkError(f"{waiting} deliveries were waiting, and not {count}")

    def checked(self) -> int:
        """The bytes taken, which must be all that arrived, and all by the transport that was asked for."""
        size = self._taken * ITEM_BYTES
        received = self._node.stats()["bytes_received"]
        if not received[self._transport] == sum(received.values()) == size:
            raise BenchmarkError(f"received {received}, and not {size} bytes over {self._transport}")
        return size
