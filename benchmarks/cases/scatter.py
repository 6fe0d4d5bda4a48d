"""What it costs, in memory and time, to move many small pages that are scattered on both sides."""

import time
from statistics import median

import numpy as np

import towline
from benchmarks.harness import memory
from benchmarks.harness.case import Case, Plan, Record, verdict
from benchmarks.harness.routes import Options, Pairing
from benchmarks.harness.walker import Walker
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import MIB

PAGES = 262_144
PAGE_BYTES = 2048
LAYERS = (1, 64)
MAX_EXTRA_BYTES = 64 * MIB


class Side(Walker):
    """Either process. Neither has a pool to stage the pages in."""

    def __init__(self, options: Options, layers: int, listed: int, is_source: bool) -> None:
        # Some pages are in no list, so that a write which strays can be seen.
        slots = listed + listed // 4
        super().__init__({**options, "pool": 0}, layers * slots * PAGE_BYTES, is_source)
        self._layers = list(self.memory.reshape(layers, slots, PAGE_BYTES))
        lists = [np.random.default_rng(seed).permutation(slots)[:listed] for seed in (1, 2)]
        self._indices = lists[0 if is_source else 1]
        self._sources, self._destinations = (
            (np.arange(layers)[:, None] * slots + each).ravel() for each in lists
        )

    def offer_pages(self) -> float:
        started = time.perf_counter()
        self.offers.append(self.node.put("pages", self._pages(), copy=False))
        return time.perf_counter() - started

    def fetch_pages(self, peer: str) -> float:
        started = time.perf_counter()
        self.node.get(peer, "pages", out=self._pages(), timeout=100)
        return time.perf_counter() - started

    def check_pages(self, route: str) -> int:
        self.confirm(route)
        return memory.check_pages(self.memory, PAGE_BYTES, self._sources, self._destinations)

    def _pages(self) -> object:
        return towline.pages(self._layers if len(self._layers) > 1 else self._layers[0], self._indices)


def _measure(crew: Crew, plan: Plan, pairing: Pairing, layers: int) -> Record:
    """Moves the pages as `layers` tensors that share one list."""
    listed = plan.pages // layers
    source, destination = (crew.start(Side, pairing.options, layers, listed, each) for each in (True, False))
    address = source.address()
    for side in source, destination:
        side.mark_level()
    seconds, checked = [], 0
    for _ in range(plan.rounds):
        destination.clear()
        seconds.append(source.offer_pages() + destination.fetch_pages(address))
        source.settle()
        checked += destination.check_pages(pairing.route)
    extra = {"source_extra_bytes": source.peak_growth(), "destination_extra_bytes": destination.peak_growth()}
    return {
        "layers": layers,
        "pages_per_layer": listed,
        **extra,
        "extra_bytes": max(extra.values()),
        "gb_per_second": plan.pages * PAGE_BYTES / 1e9 / median(seconds),
        "checked_bytes": checked,
        "is_judged": plan.pages == PAGES,
    }


def _rows(record: Record) -> list[list[str]]:
    layout, extra = f"{record['layers']} x {record['pages_per_layer']:,}", record["extra_bytes"]
    outcome = verdict(extra < MAX_EXTRA_BYTES, record["is_judged"])
    return [[layout, f"{extra / MIB:.1f} MiB", f"{record['gb_per_second']:.2f}", outcome]]


CASE = Case(
    "Memory for pages",
    _measure,
    f"Pages of {PAGE_BYTES // 1024} KiB, scattered on both sides. The target is under "
    f"{MAX_EXTRA_BYTES // MIB} MiB of extra memory for {PAGES:,} pages:",
    ["Path", "Layers x pages", "Extra memory", "GB/s", "Target"],
    _rows,
    kinds=LAYERS,
)
