"""The two processes of a pair that moves scattered pages. Neither has a pool to stage them in."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import towline
from benchmarks import memory, routes
from benchmarks.meter import Metered
from benchmarks.scatter import PAGE_BYTES

_SOURCE_SEED, _DESTINATION_SEED = 1, 2


class _Side(Metered):
    def __init__(self, options: Mapping[str, Any], layers: int, listed: int) -> None:
        self._node = towline.Node(pool=0, **options)
        self._listed = listed
        # Some pages are in no list, so that a write which strays can be seen.
        self._slots = listed + listed // 4
        self._memory = memory.ordinary(layers * self._slots * PAGE_BYTES)
        self._layers = list(self._memory.reshape(layers, self._slots, PAGE_BYTES))

    def _choose(self, seed: int) -> NDArray[np.int64]:
        return np.random.default_rng(seed).permutation(self._slots)[: self._listed]

    def _pages(self, indices: NDArray[np.int64]) -> object:
        return towline.pages(self._layers if len(self._layers) > 1 else self._layers[0], indices)


class Source(_Side):
    def __init__(self, options: Mapping[str, Any], layers: int, listed: int) -> None:
        super().__init__(options, layers, listed)
        self._indices = self._choose(_SOURCE_SEED)
        memory.fill(self._memory)

    def address(self) -> str:
        return self._node.address

    def offer(self) -> float:
        started = time.perf_counter()
        self._offer = self._node.put("pages", self._pages(self._indices), copy=False)
        return time.perf_counter() - started

    def settle(self) -> None:
        self._offer.result()


class Destination(_Side):
    def __init__(self, options: Mapping[str, Any], layers: int, listed: int) -> None:
        super().__init__(options, layers, listed)
        self._indices = self._choose(_DESTINATION_SEED)
        first_slots = np.arange(layers)[:, None] * self._slots
        self._sources = (first_slots + self._choose(_SOURCE_SEED)).ravel()
        self._destinations = (first_slots + self._indices).ravel()
        self._expected: dict[str, int] = {}

    def clear(self) -> None:
        self._memory.fill(0)

    def fetch(self, peer: str, route: str) -> float:
        started = time.perf_counter()
        self._node.get(peer, "pages", out=self._pages(self._indices), timeout=100)
        seconds = time.perf_counter() - started
        routes.expect(self._expected, route, self._sources.size * PAGE_BYTES)
        routes.confirm(self._node.stats(), self._expected)
        return seconds

    def check(self) -> int:
        return memory.check_pages(self._memory, PAGE_BYTES, self._sources, self._destinations)
