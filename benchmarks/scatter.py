"""What it costs, in memory and time, to move many small pages that are scattered on both sides."""

from dataclasses import dataclass
from statistics import median

from benchmarks.footprint import Pairing
from benchmarks.worker import Worker
from benchmarks.workloads import MIB

PAGES = 262_144
PAGE_BYTES = 2048
LAYERS = (1, 64)
MAX_EXTRA_BYTES = 64 * MIB


@dataclass(frozen=True)
class Scatter:
    source_extra_bytes: int
    destination_extra_bytes: int
    gb_per_second: float
    checked_bytes: int

    @property
    def extra_bytes(self) -> int:
        return max(self.source_extra_bytes, self.destination_extra_bytes)


def measure(pairing: Pairing, pages: int, layers: int, rounds: int) -> Scatter:
    """Moves `pages` in all, as `layers` tensors that share one list."""
    arguments = pairing.options, layers, pages // layers
    with (
        Worker("benchmarks.scatter_nodes:Source", *arguments, variables={}) as source,
        Worker("benchmarks.scatter_nodes:Destination", *arguments, variables={}) as destination,
    ):
        address = source.call("address")
        for side in source, destination:
            side.call("mark_level")
        seconds, checked = [], 0
        for _ in range(rounds):
            destination.call("clear")
            seconds.append(source.call("offer") + destination.call("fetch", address, pairing.routes[0]))
            source.call("settle")
            checked += destination.call("check")
        rate = pages * PAGE_BYTES / 1e9 / median(seconds)
        return Scatter(source.call("peak_growth"), destination.call("peak_growth"), rate, checked)
