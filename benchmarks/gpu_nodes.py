"""The processes of the GPU benchmark. Their memory is registered, as a KV cache would be."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import towline
from benchmarks import memory, routes
from benchmarks.gpu_driver import Stream
from benchmarks.gpu_loads import Load
from benchmarks.gpu_memory import Allocation, Array

_SOURCE_SEED, _DESTINATION_SEED = 1, 2


class _Side:
    def __init__(self, options: Mapping[str, Any], size: int, device: int) -> None:
        self._memory = Allocation(size, device)
        # With a stream, each call pays for an event, as it does with a framework's tensor.
        self._array = Array(self._memory, Stream(device))
        self._node = towline.Node(pool=0, **options)
        self._node.register(self._array)

    def _choose(self, load: Load, seed: int) -> NDArray[np.int64]:
        slots = self._memory.size // load.page_bytes
        return np.random.default_rng(seed).permutation(slots)[: load.moves[0].size // load.page_bytes]

    def _tensors(self, load: Load, starts: list[int], seed: int) -> list[object]:
        if not load.page_bytes:
            return [self._array[start : start + load.moves[0].size] for start in starts]
        slots = self._array.view(np.uint8, (self._memory.size // load.page_bytes, load.page_bytes))
        return [towline.pages(slots, self._choose(load, seed))]


class Source(_Side):
    def __init__(self, options: Mapping[str, Any], size: int, device: int) -> None:
        super().__init__(options, size, device)
        contents = np.empty(size, np.uint8)
        memory.fill(contents)
        self._memory.write(contents)

    def address(self) -> str:
        return self._node.address

    def offer(self, load: Load) -> None:
        tensors = self._tensors(load, [move.source for move in load.moves], _SOURCE_SEED)
        self._offers = [self._node.put(str(key), each, copy=False) for key, each in enumerate(tensors)]

    def settle(self) -> None:
        for offer in self._offers:
            offer.result()


class Destination(_Side):
    def __init__(self, options: Mapping[str, Any], size: int, device: int) -> None:
        super().__init__(options, size, device)
        self._expected = 0

    def fetch(self, peer: str, load: Load, route: str) -> float:
        self._memory.write(np.zeros(self._memory.size, np.uint8))
        tensors = self._tensors(load, [move.destination for move in load.moves], _DESTINATION_SEED)
        started = time.perf_counter()
        for key, out in enumerate(tensors):
            self._node.get(peer, str(key), out=out, timeout=100)
        seconds = time.perf_counter() - started
        self._expected += sum(move.size for move in load.moves)
        routes.confirm(self._node.stats(), {route: self._expected})
        return seconds

    def check(self, load: Load) -> int:
        if not load.page_bytes:
            return memory.check(self._memory.read(), load.moves)
        pages = self._choose(load, _SOURCE_SEED), self._choose(load, _DESTINATION_SEED)
        return memory.check_pages(self._memory.read(), load.page_bytes, *pages)


class PlainCopy:
    def __init__(self, size: int, device: int) -> None:
        self._source, self._destination = (Allocation(size, device).address for _ in range(2))
        self._stream = Stream(device)

    def time(self, load: Load) -> float:
        started = time.perf_counter()
        for move in load.moves:
            self._stream.copy(self._destination + move.destination, self._source + move.source, move.size)
            self._stream.synchronize()
        return time.perf_counter() - started
