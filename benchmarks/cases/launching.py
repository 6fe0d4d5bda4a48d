"""What the CPU pays for each page of a transfer between GPUs, on a driver whose kernels end at once."""

import argparse
import ctypes
import importlib
import time

import numpy as np
from numpy.typing import NDArray

import towline
from benchmarks.harness.case import Table
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pages import add_option, report
from benchmarks.harness.party import Party
from benchmarks.harness.worker import Crew, Worker
from gpu_driver import library, on
from gpu_memory import Allocation, Array, MappedAllocation

TARGET_NANOSECONDS = 10
PAGES, PAGE_BYTES = 40_960, 4096
_CALLS = 4


class Cache(Party):
    """Its pages are never touched."""

    def __init__(self, memory: str, seed: int) -> None:
        super().__init__({"transport": "shm", "pool": 0})
        library().test_cuda_set(b"instant", ctypes.c_int64(1))
        # Only even pages are listed, so that no two merge.
        self._indices = 2 * np.random.default_rng(seed).permutation(PAGES)
        size = 2 * PAGES * PAGE_BYTES
        allocation = Allocation(size) if memory == "allocated" else MappedAllocation(size, buffer_bytes=size)
        self._cache = Array(allocation).reshape(-1, PAGE_BYTES)
        if memory == "allocated":
            self.node.register(self._cache)

    def prepare(self, count: int) -> None:
        """Capsules, as this array's own DLPack is written in Python, and would cost more than a transfer."""
        capsules = (self._cache.__dlpack__(stream=-1, max_version=(1, 0)) for _ in range(_CALLS))
        self._lists = [towline.pages(capsule, self._indices[:count]) for capsule in capsules]

    def offer(self) -> None:
        with on(0):
            self.offers = [self.node.put(str(key), data, copy=False) for key, data in enumerate(self._lists)]

    def read(self, source: str) -> None:
        with on(0):
            for key, out in enumerate(self._lists):
                self.node.get(source, str(key), out=out)

    def spent(self) -> tuple[int, int]:
        """Nanoseconds of CPU, and launches."""
        library().test_cuda_get.restype = ctypes.c_int64
        return time.process_time_ns(), library().test_cuda_get(b"launches")


def _nanoseconds(source: Worker, reader: Worker, pages: int) -> NDArray[np.float64]:
    """For one transfer, at each end."""
    source.prepare(pages)
    reader.prepare(pages)
    before = np.array([source.spent(), reader.spent()])
    source.offer()
    reader.read(source.address())
    source.settle()
    nanoseconds, launches = (np.array([source.spent(), reader.spent()]) - before).T
    reader.confirm("cuda_ipc")
    if launches.tolist() != [0, _CALLS]:
        raise BenchmarkError(f"{_CALLS} transfers took {launches.tolist()} launches at the two ends")
    return np.array(nanoseconds / _CALLS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    add_option(parser)
    options, rows = parser.parse_args(), []
    for memory in "allocated", "mapped":
        with Crew() as crew:
            source, reader = (crew.start(Cache, memory, seed) for seed in (1, 2))
            costs = [
                [_nanoseconds(source, reader, pages) for pages in (2, PAGES)] for _ in range(options.rounds)
            ]
        few, many = np.median(costs, axis=0)
        cells = (
            " + ".join(f"{end:.1f}" for end in ends)
            for ends in (few / 1000, many / 1000, (many - few) / PAGES)
        )
        rows.append([memory.capitalize(), *cells])
    header = ["Memory", "2 pages, µs", f"{PAGES:,} pages, µs", "Each further page, ns"]
    caption = (
        f"CPU time at the source and at the reader. The target for a page is under {TARGET_NANOSECONDS} ns."
    )
    report("launching", Table(caption, header, rows), options.docs)


if __name__ == "__main__":
    # Imported by its name, under which the workers look for its classes.
    importlib.import_module(__spec__.name).main()
