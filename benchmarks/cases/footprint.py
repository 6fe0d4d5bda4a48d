"""What a node costs once it has moved bulk data: CPU while it is idle, and memory beyond the pools."""

import mmap
import os
import subprocess
import sys
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import routes
from benchmarks.harness.case import Case, Plan, Record, verdict
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.party import Party
from benchmarks.harness.routes import PAIRINGS, Pairing
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import EMBEDDING, MIB, TENSORS

MAX_IDLE_SHARE = 0.01
MAX_ADDED_BYTES = 32 * MIB

_POOL = "/memfd:towline-pool"
# A prime, so that a chunk which lands in another's place changes the checksum.
_NOISE_BYTES = 65521


class Measured(Party):
    """Its process does without NumPy, which would swamp the figures."""

    def offer(self, sizes: Sequence[int], in_pool: bool) -> list[int]:
        """Puts an item of each size, and returns their checksums."""
        checksums = []
        for size in sizes:
            buffer, noise = self._buffer(size, in_pool), os.urandom(_NOISE_BYTES)
            for at in range(0, size, _NOISE_BYTES):
                buffer[at : at + _NOISE_BYTES] = noise[: size - at]
            checksums.append(zlib.crc32(buffer))
            self.offers.append(self.node.put(str(size), buffer, copy=False))
        return checksums

    def fetch(self, peer: str, sizes: Sequence[int], in_pool: bool, route: str) -> list[int]:
        before = self.node.stats()
        items = (self.node.get(peer, str(size), out=self._buffer(size, in_pool)) for size in sizes)
        checksums = list(map(zlib.crc32, items))
        routes.confirm(self.node.stats(), route, before)
        return checksums

    def clocks(self) -> tuple[float, float]:
        """CPU seconds and elapsed seconds."""
        if not self.node.stats()["sessions"]:
            raise BenchmarkError("the node has no session, so its idle figure would mean nothing")
        return time.process_time(), time.monotonic()

    def smaps(self) -> str:
        if "numpy" in sys.modules:
            raise BenchmarkError("NumPy was imported, and would be counted as the node's memory")
        return Path("/proc/self/smaps").read_text()

    def _buffer(self, size: int, in_pool: bool) -> memoryview:
        """A mapping of its own goes back to the system when dropped, and so stays out of the figure."""
        owner: Any = self.node.empty(size, "uint8") if in_pool else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        return memoryview(owner)


def _measure(crew: Crew, plan: Plan, pairing: Pairing) -> Record:
    """Each figure is the worse of the two nodes'."""
    sizes = [each.size for each in plan.workloads if each in TENSORS] or [EMBEDDING.size]
    nodes = [crew.start(Measured, pairing.options) for _ in range(2)]
    for source, reader in nodes, nodes[::-1]:
        for in_pool, route in (False, pairing.route), (True, pairing.pool_route):
            sent = source.offer(sizes, in_pool)
            if reader.fetch(source.address(), sizes, in_pool, route) != sent:
                raise BenchmarkError(f"wrong bytes arrived by the route {route}")
            source.settle()

    before = [node.clocks() for node in nodes]
    time.sleep(plan.idle)
    after = [node.clocks() for node in nodes]
    shares = [(end[0] - start[0]) / (end[1] - start[1]) for start, end in zip(before, after, strict=True)]
    resident = max(_resident_beyond_pools(node.smaps()) for node in nodes)
    return {
        "idle_share": max(shares),
        "added_bytes": resident - _resident_beyond_pools(_smaps_of_bare_python()),
    }


def _resident_beyond_pools(smaps: str) -> int:
    total, in_pool = 0, False
    for line in smaps.splitlines():
        name, *values = line.split()
        if not name.endswith(":"):
            in_pool = _POOL in values
        elif name == "Rss:" and not in_pool:
            total += int(values[0]) * 1024
    return total


def _smaps_of_bare_python() -> str:
    """The baseline is a process that has imported nothing, so none of the package's imports come free."""
    program = "print(open('/proc/self/smaps').read(), end='')"
    return subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)


def _rows(record: Record) -> list[list[str]]:
    idle, added = record["idle_share"], record["added_bytes"]
    is_met = idle < MAX_IDLE_SHARE and added < MAX_ADDED_BYTES
    return [[f"{idle:.3%}", f"{added / MIB:.1f} MiB", verdict(is_met)]]


CASE = Case(
    "Footprint",
    _measure,
    f"A node after bulk transfers. The targets are under {MAX_IDLE_SHARE:.0%} of a core "
    f"and under {MAX_ADDED_BYTES // MIB} MiB:",
    ["Path", "Idle CPU", "Memory beyond the pools", "Target"],
    _rows,
    PAIRINGS,
)
