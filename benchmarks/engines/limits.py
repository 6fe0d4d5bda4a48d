"""The machine's limits: the same walks as the engines', by bare copies and system calls."""

import ctypes
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import machine, memory
from benchmarks.harness.case import Plan, Record
from benchmarks.harness.samples import Figure, Sample
from benchmarks.harness.worker import Crew
from benchmarks.harness.workloads import Draw, Work, Workload, count_calls

_PAGE = 4096

# Among the engines.
KEY = "limits"

TCP, HOST, POOL, MEMCPY = "tcp", "host", "pool", "memcpy"
LABELS = {
    TCP: "Limit, TCP",
    HOST: "Limit, one host",
    POOL: "Limit, pool to pool",
    MEMCPY: "memcpy, one thread",
}


def _trials(workload: Workload) -> Iterator[tuple[list[str], str, int]]:
    """The limits that a method may set, its name in limits.cpp, and its number of threads or streams."""
    if workload.pause:
        return
    if workload.is_small:
        yield [TCP], "polled TCP", 1
        yield [HOST, POOL], "polled memory", 1
        return
    cores = len(os.sched_getaffinity(0))
    yield [MEMCPY, POOL], "memcpy", 1
    if cores > 1:
        yield [POOL], "memcpy", cores
    yield [POOL], "streaming stores", cores
    yield [HOST], "process_vm_readv", cores
    # A stream has two threads.
    for streams in sorted({max(cores // 2, 1), cores}):
        yield [TCP], "send", streams
        yield [TCP], "splice", streams


def _pieces(work: Work, threads: int) -> NDArray[np.int64]:
    """Rows of source, destination and size. The threads take rows in turn, so tensors are cut up for them."""
    if isinstance(work, Draw):
        size, sources, destinations = memory.draw(work)
        return np.column_stack([sources * size, destinations * size, np.full(sources.size, size)])
    step = -(-work[0].size // (threads * _PAGE)) * _PAGE
    return np.array(
        [
            (source + at, destination + at, min(step, size - at))
            for source, destination, size in work
            for at in range(0, size, step)
        ]
    )


class Probe:
    def __init__(self, size: int) -> None:
        self._seconds = machine.load_library(Path(__file__).with_suffix(".cpp").read_text()).limit_seconds
        self._seconds.restype = ctypes.c_double
        self._seconds.argtypes = [ctypes.c_char_p, *[ctypes.c_size_t] * 5]
        self._source, self._destination = memory.ordinary(size), memory.ordinary(size)
        memory.fill(self._source)

    def time(self, method: str, threads: int, work: Work) -> Sample:
        pieces = _pieces(work, threads)
        addresses = (each.ctypes.data for each in (self._source, self._destination, pieces))
        self._destination.fill(0)
        cpu_at_start = time.process_time()
        seconds = self._seconds(method.encode(), threads, *addresses, len(pieces))
        cpu_seconds = time.process_time() - cpu_at_start
        return Sample(count_calls(work), memory.check_work(self._destination, work), seconds, cpu_seconds)


class Meter:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._figures: dict[str, dict[str, Figure]] = defaultdict(lambda: defaultdict(Figure))

    def take_turn(self, crew: Crew) -> Record:
        probe = crew.start(Probe, self._plan.memory)
        for workload in self._plan.workloads:
            for number, (limits, method, threads) in enumerate(_trials(workload), 1):
                sample = probe.time(method, threads, workload.work(self._plan.memory, number))
                name = method if threads == 1 else f"{method} x {threads}"
                for limit in limits:
                    self._figures[limit][workload.key].rounds[name].append(sample)
        return {}

    def records(self) -> Record:
        return {
            limit: {"label": LABELS[limit], "workloads": {key: each.record() for key, each in row.items()}}
            for limit, row in self._figures.items()
        }
