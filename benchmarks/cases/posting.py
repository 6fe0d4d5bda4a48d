"""What the CPU pays for each page that RDMA moves, against a provider that does nothing."""

import argparse
import contextlib
import ctypes
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

import towline
from benchmarks.harness.case import Table
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pages import add_option, report

TARGET_NANOSECONDS = 100
LOADS = ((40_960, 4096, 1), (40_960, 4096, 80), (16_384, 32_768, 1))


@dataclass(frozen=True)
class Cost:
    """Nanoseconds of CPU for each page, and READs for each doorbell and each completion."""

    workers: float
    process: float
    per_doorbell: float
    per_completion: float


def _worker_nanoseconds() -> int:
    """The CPU time of the threads that post and complete."""
    total = 0
    for task in Path("/proc/self/task").iterdir():
        # Other threads, such as those that connect queue pairs, may end meanwhile.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (task / "comm").read_text() == "towline-worker\n":
                # This is how the kernel names another thread's CPU clock.
                total += time.clock_gettime_ns(~int(task.name) << 3 | 6)
    return total


def _take_counts(provider: ctypes.CDLL) -> list[int]:
    counts = (ctypes.c_uint64 * 4)()
    provider.idle_verbs_take_counts(counts)
    return list(counts)


def _rounds(provider: ctypes.CDLL, pages: int, page_bytes: int, layers: int) -> Iterator[Cost]:
    listed = pages // layers
    random = np.random.default_rng(1)
    with towline.Node(transport="rdma", pool=0) as source, towline.Node(transport="rdma", pool=0) as reader:
        # Only even pages are listed, so that no two merge. The provider touches none of them.
        caches = [[np.empty((2 * listed, page_bytes), np.uint8) for _ in range(layers)] for _ in range(2)]
        source.register(caches[0])
        reader.register(caches[1])
        while True:
            data, out = (towline.pages(cache, 2 * random.permutation(listed)) for cache in caches)
            workers, process = _worker_nanoseconds(), time.process_time_ns()
            offer = source.put("pages", data, copy=False)
            reader.get(source.address, "pages", out=out)
            offer.result()
            process, workers = time.process_time_ns() - process, _worker_nanoseconds() - workers
            reads, moved, doorbells, signalled = _take_counts(provider)
            if (reads, moved) != (pages, pages * page_bytes):
                raise BenchmarkError(f"{pages} pages became {reads} READs of {moved} bytes in all")
            yield Cost(workers / pages, process / pages, reads / doorbells, reads / signalled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("provider", type=Path, help="the libibverbs.so.1 built from benchmarks/idle_verbs")
    parser.add_argument("--rounds", type=int, default=51)
    add_option(parser)
    arguments = parser.parse_args()
    # A library that is already loaded under that name is the one that Towline gets.
    provider = ctypes.CDLL(str(arguments.provider.resolve()))
    rows = []
    for pages, page_bytes, layers in LOADS:
        rounds = _rounds(provider, pages, page_bytes, layers)
        costs = [cost for _, cost in zip(range(1 + arguments.rounds), rounds, strict=False)][1:]
        figures = (median(getattr(cost, name) for cost in costs) for name in Cost.__annotations__)
        name = f"{pages:,} of {page_bytes // 1024} KiB" + (f", in {layers} layers" if layers > 1 else "")
        rows.append([name, *(f"{figure:.0f}" for figure in figures)])
    header = [
        "Pages",
        "Posting and completing, ns",
        "Both nodes in all, ns",
        "READs per doorbell",
        "READs per completion",
    ]
    caption = (
        f"CPU time for each page. The target for posting and completing is under {TARGET_NANOSECONDS} ns."
    )
    report("posting", Table(caption, header, rows), arguments.docs)


if __name__ == "__main__":
    main()
