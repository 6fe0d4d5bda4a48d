"""One process of a pair whose footprint is measured. It does without NumPy, which would swamp the figures."""

import mmap
import os
import sys
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import towline
from benchmarks import routes
from benchmarks.errors import BenchmarkError

# A prime, so that a chunk which lands in another's place changes the checksum.
_NOISE_BYTES = 65521


class FootprintNode:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._node = towline.Node(**options)
        self._offers: list[towline.Op] = []
        self._expected: dict[str, int] = {}

    def address(self) -> str:
        return self._node.address

    def offer(self, sizes: Sequence[int], in_pool: bool) -> list[int]:
        """Puts an item of each size, and returns their checksums."""
        checksums = []
        for size in sizes:
            buffer, noise = self._buffer(size, in_pool), os.urandom(_NOISE_BYTES)
            for at in range(0, size, _NOISE_BYTES):
                buffer[at : at + _NOISE_BYTES] = noise[: size - at]
            checksums.append(zlib.crc32(buffer))
            self._offers.append(self._node.put(str(size), buffer, copy=False))
        return checksums

    def fetch(self, peer: str, sizes: Sequence[int], in_pool: bool, route: str) -> list[int]:
        checksums = []
        for size in sizes:
            checksums.append(zlib.crc32(self._node.get(peer, str(size), out=self._buffer(size, in_pool))))
            routes.expect(self._expected, route, size)
        routes.confirm(self._node.stats(), self._expected)
        return checksums

    def settle(self) -> None:
        while self._offers:
            self._offers.pop().result()

    def clocks(self) -> tuple[float, float]:
        """CPU seconds and elapsed seconds."""
        if not self._node.stats()["sessions"]:
            raise BenchmarkError("the node has no session, so its idle figure would mean nothing")
        return time.process_time(), time.monotonic()

    def smaps(self) -> str:
        if "numpy" in sys.modules:
            raise BenchmarkError("NumPy was imported, and would be counted as the node's memory")
        return Path("/proc/self/smaps").read_text()

    def _buffer(self, size: int, in_pool: bool) -> memoryview:
        """A mapping of its own goes back to the system when dropped, and so stays out of the figure."""
        owner: Any = self._node.empty(size, "uint8") if in_pool else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        return memoryview(owner)
