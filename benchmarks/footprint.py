"""What a node costs once it has moved bulk data: CPU while it is idle, and memory beyond the pools."""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.errors import BenchmarkError
from benchmarks.worker import Worker
from benchmarks.workloads import MIB

MAX_IDLE_SHARE = 0.01
MAX_ADDED_BYTES = 32 * MIB

_POOL = "/memfd:towline-pool"


@dataclass(frozen=True)
class Pairing:
    key: str
    label: str
    options: Mapping[str, object]
    # The routes that data takes from the caller's memory, and from the pool.
    routes: tuple[str, str]


TCP = Pairing("tcp", "TCP", {"transport": "tcp"}, ("stream", "stream"))
HOST = Pairing("host", "One host", {}, ("attach", "mapped"))
PAIRINGS = (TCP, HOST, Pairing("ring", "Shared ring", {"isolate": True}, ("ring", "ring")))


@dataclass(frozen=True)
class Footprint:
    """Each figure is the worse of the two nodes'."""

    idle_share: float
    added_bytes: int

    @property
    def meets_targets(self) -> bool:
        return self.idle_share < MAX_IDLE_SHARE and self.added_bytes < MAX_ADDED_BYTES


def measure(pairing: Pairing, sizes: Sequence[int], idle_seconds: float) -> Footprint:
    factory = "benchmarks.footprint_node:FootprintNode"
    with (
        Worker(factory, pairing.options, variables={}) as first,
        Worker(factory, pairing.options, variables={}) as second,
    ):
        for source, reader in (first, second), (second, first):
            for in_pool, route in zip((False, True), pairing.routes, strict=True):
                sent = source.call("offer", sizes, in_pool)
                if reader.call("fetch", source.call("address"), sizes, in_pool, route) != sent:
                    raise BenchmarkError(f"wrong bytes arrived by the route {route}")
                source.call("settle")

        nodes = first, second
        before = [node.call("clocks") for node in nodes]
        time.sleep(idle_seconds)
        after = [node.call("clocks") for node in nodes]
        resident = max(resident_beyond_pools(node.call("smaps")) for node in nodes)

    shares = [(end[0] - start[0]) / (end[1] - start[1]) for start, end in zip(before, after, strict=True)]
    return Footprint(max(shares), resident - resident_beyond_pools(_smaps_of_bare_python()))


def resident_beyond_pools(smaps: str) -> int:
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
